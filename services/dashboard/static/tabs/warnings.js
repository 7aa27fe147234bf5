// A job's warnings, with a line for each kind, so that one which repeats hides no other.

import { get } from "../page/api.js";
import { el, keyedList } from "../page/dom.js";
import { whole } from "../page/format.js";
import { jobAddress } from "../page/route.js";
import { clipped } from "../page/text.js";

const MOST_EVENTS = 10_000;

// Every start of a job repeats its `plan` warnings. Each counts once, and they follow what the run itself met.
function byKind(events) {
  const kinds = [...Map.groupBy(events.toReversed(), (event) => event.kind)].map(([kind, own]) => ({
    ...own[0],
    count: kind === "plan" ? new Set(own.map((event) => event.message)).size : own.length,
  }));
  return kinds.sort((a, b) => (a.kind === "plan") - (b.kind === "plan"));
}

export function warningBanner(id) {
  const line = ({ kind, count, step, message }) =>
    el(
      "div",
      clipped("a", count > 1 ? `${kind} ×${whole(count)}` : kind, {
        href: jobAddress(id, "events", { level: "warning" }),
      }),
      clipped("span", step ? `step ${whole(step)}: ${message}` : message),
    );
  const node = el("div.notice.warning.brief", { hidden: true });
  const showLines = keyedList(node, line);
  return {
    node,
    async refresh(job) {
      const { events } = await get([id, "events"], { level: ["warning", "error"], newest: true, limit: MOST_EVENTS });
      const lines = byKind(events.filter((event) => event.message !== job.error)); // That one is above the tabs.
      showLines(lines);
      node.hidden = !lines.length;
    },
  };
}
