// A job's charts, under whatever needs attention.

import { actorTrouble } from "./actors.js";
import { get } from "./api.js";
import { chartGrid } from "./chart-grid.js";
import { el, setText, showText } from "./dom.js";
import { counted } from "./format.js";
import { FINAL_STATES } from "./status.js";

const MOST_WARNINGS = 100;

export function overviewTab(id) {
  const grid = chartGrid("The charts appear after the first step.");
  const health = el("p.notice.error", { hidden: true });
  const [count, newest] = [el("a", { href: `#/jobs/${id}/events?level=warning` }), el("span")];
  const warnings = el("p.notice.warning.brief", { hidden: true }, count, newest);
  return {
    node: el("div.stack", health, warnings, grid.node),
    async refresh(job) {
      const [{ events }, actors] = await Promise.all([
        get([id, "events"], { level: ["warning", "error"], newest: true, limit: MOST_WARNINGS }),
        FINAL_STATES.includes(job.state) ? null : get([id, "actors"]),
        get([id, "charts"]).then(({ charts }) => grid.show(charts)),
      ]);
      showText(health, actors && actorTrouble(actors));
      const shown = events.filter((event) => event.message !== job.error); // That one is above the tabs.
      warnings.hidden = !shown.length;
      if (!shown.length) return;
      setText(count, events.length < MOST_WARNINGS ? counted(shown.length, "warning") : "Many warnings");
      setText(newest, ` · step ${shown.at(-1).step}: ${shown.at(-1).message}`);
    },
  };
}
