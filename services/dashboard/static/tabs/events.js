// A job's events, newest first.

import { get } from "../page/api.js";
import { el, showText } from "../page/dom.js";
import { moment, whole } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { rememberQuery } from "../page/route.js";
import { table } from "../page/table.js";
import { plain } from "../page/text.js";

const MOST = 500;

function eventRow({ time, step, level, kind, message }) {
  return el(
    "tr",
    el("td.muted.tight", moment(time)),
    el("td.number", whole(step)),
    el(
      "td",
      el("span", { class: `mark ${level}`, title: level }, plain(level === "info" ? kind : `${level}: ${kind}`)),
    ),
    el("td.text.message", plain(message)),
  );
}

export function eventsTab(id, query) {
  const onchange = () => {
    rememberQuery({ level: only.checked ? "warning" : null });
    refreshNow();
  };
  const only = el("input", { type: "checkbox", checked: query.has("level"), onchange });
  const events = table(["Time", "#Step", "Kind", "Message"], "There are none.", eventRow);
  const cut = el("span.muted");
  return {
    node: el("div.stack", el("div.row", el("label", only, "Only warnings and errors"), cut), events.node),
    async refresh() {
      const level = only.checked ? ["warning", "error"] : [];
      const reply = await get([id, "events"], { level, newest: true, limit: MOST });
      events.show(reply.events.toReversed());
      showText(cut, reply.events.length === MOST ? `These are the newest ${MOST}.` : "");
    },
  };
}
