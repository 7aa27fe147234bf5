// The end of one log. It grows in place, and scrolls along only while the reader is at the bottom.

import { get } from "../page/api.js";
import { button, el, keyedList, setEnabled, setText } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { rememberQuery } from "../page/route.js";
import { plain } from "../page/text.js";

const FIRST_BYTES = 2 ** 16;
const MOST_BYTES = 2 ** 22;

export function logsTab(id, query) {
  const text = el("pre.card.log", { tabindex: 0, role: "region", "aria-label": "Log text" });
  const size = el("span.muted");
  let reading;

  function open(name, span = FIRST_BYTES) {
    reading = { name, span, start: null, offset: null };
    text.replaceChildren();
  }
  const onchange = () => {
    open(choice.value);
    rememberQuery({ name: choice.value });
    refreshNow();
  };
  const choice = el("select", { "aria-label": "Log", onchange });
  const showNames = keyedList(choice, (name) => el("option", { value: name }, name));
  const earlier = button("Show earlier lines", () => {
    open(reading.name, Math.min(MOST_BYTES, 4 * (reading.offset - reading.start) || FIRST_BYTES));
    refreshNow();
  });
  const empty = el("p.card.empty", "Loading…");
  const viewer = el("div.stack", { hidden: true }, el("div.row", choice, earlier, size), text);
  open(query.get("name"));

  async function readOn(log) {
    // It was rewritten, or would take the page too long to catch up with.
    if (reading.offset > log.bytes || log.bytes - (reading.offset ?? log.bytes) > MOST_BYTES) open(log.name);
    const mine = reading;
    mine.offset ??= mine.start = Math.max(0, log.bytes - mine.span);
    while (mine.offset < log.bytes) {
      const page = await get([id, "logs", log.name], { offset: mine.offset });
      if (mine !== reading || page.next <= mine.offset) return;
      const isAtBottom = text.scrollHeight - text.scrollTop - text.clientHeight < 8;
      text.append(Object.assign(new Text(plain(page.text)), { end: page.next }));
      mine.offset = page.next;
      while (isAtBottom && mine.offset - text.firstChild.end > MOST_BYTES) {
        mine.start = text.firstChild.end;
        text.firstChild.remove();
      }
      if (isAtBottom) text.scrollTop = text.scrollHeight;
    }
  }

  return {
    node: el("div", viewer, empty),
    async refresh() {
      const { logs } = await get([id, "logs"]);
      setText(empty, "The job has no logs yet.");
      [viewer.hidden, empty.hidden] = [!logs.length, logs.length > 0];
      if (!logs.length) return;
      const named = (name) => logs.find((log) => log.name === name);
      const log = named(reading.name) ?? named("controller") ?? logs[0];
      showNames(logs.map(({ name }) => name));
      if (log.name !== reading.name) open(log.name);
      if (choice.value !== log.name) choice.value = log.name;
      await readOn(log);
      const shown = reading.offset - reading.start;
      setText(size, reading.start ? `The last ${bytes(shown)} of ${bytes(reading.offset)}` : bytes(shown));
      setEnabled(earlier, reading.start > 0 && shown < MOST_BYTES);
    },
  };
}
