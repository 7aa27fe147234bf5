// The page that `paceline report` writes. Its data is in the file.

import { chartGrid } from "./chart-grid.js";
import { el } from "./dom.js";
import { progressBar, stateBadge } from "./status.js";

const run = JSON.parse(document.getElementById("run").textContent);
const parts = [stateBadge(), progressBar()];
const runCharts = chartGrid("This run has finished no step.");
document.querySelector("main").append(
  el(
    "div.stack",
    el("div.row", el("h1", run.status.name), parts.map((part) => part.node), el("code.muted", run.status.id)),
    run.status.error ? el("p.notice.error", run.status.error) : null,
    runCharts.node,
  ),
);
for (const part of parts) part.update(run.status);
runCharts.show(run.charts);
