// A job's charts, under whatever needs attention.

import { chartBoard, ofOneRun } from "../charts/board.js";
import { highlights } from "../charts/highlights.js";
import { get } from "../page/api.js";
import { el, showText } from "../page/dom.js";
import { refreshNow } from "../page/poll.js";
import { FINAL_STATES } from "../page/status.js";
import { actorTrouble } from "./actors.js";
import { samplesAddress } from "./samples.js";
import { warningBanner } from "./warnings.js";

export function overviewTab(id) {
  const board = chartBoard("The charts appear after the first step.", { onZoom: refreshNow });
  const [health, warnings, tiles] = [el("p.notice.error", { hidden: true }), warningBanner(id), highlights()];

  async function refreshCharts() {
    const run = await get([id, "charts"], board.zoom());
    tiles.show(run.totals);
    board.show(ofOneRun(run, samplesAddress(id, run.totals)));
  }

  return {
    node: el("div.stack", health, warnings.node, tiles.node, board.node),
    close: board.close,
    async refresh(job) {
      const living = FINAL_STATES.includes(job.state) ? null : get([id, "actors"]);
      const [actors] = await Promise.all([living, warnings.refresh(job), refreshCharts()]);
      showText(health, actors && actorTrouble(actors));
    },
  };
}
