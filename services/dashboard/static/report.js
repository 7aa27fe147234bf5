// The page that `paceline report` writes. Its data is in the file.

import { chartBoard, ofOneRun } from "./charts/board.js";
import { highlights } from "./charts/highlights.js";
import { el } from "./page/dom.js";
import { progressBar, stateBadge } from "./page/status.js";
import { plain } from "./page/text.js";

const run = JSON.parse(document.getElementById("run").textContent);
const badges = [stateBadge(), progressBar()];
const [runHighlights, runCharts] = [highlights(), chartBoard("This run has finished no step.")];
document.querySelector("main").append(
  el(
    "div.stack",
    el(
      "div.row",
      el("h1", plain(run.status.name)),
      badges.map((part) => part.node),
      el("code.muted", run.status.id),
    ),
    run.status.error ? el("p.notice.error", plain(run.status.error)) : null,
    runHighlights.node,
    runCharts.node,
  ),
);
for (const part of badges) part.update(run.status);
runHighlights.show(run.totals);
runCharts.show(ofOneRun(run));
