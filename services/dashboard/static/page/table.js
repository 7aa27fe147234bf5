// Tables whose rows keep their nodes while the page refreshes.

import { el, keyedList, showText } from "./dom.js";

// A heading is a node, or a text that starts with "#" for a column of numbers.
function heading(text) {
  if (text instanceof Node) return text;
  return el(text[0] === "#" ? "th.number" : "th", { scope: "col" }, text.replace(/^#/, ""));
}

export function table(headings, emptyText, makeRow, keyOf) {
  const body = el("tbody");
  const grid = el("table", { hidden: true }, el("thead", el("tr", headings.map(heading))), body);
  const empty = el("p.empty", "Loading…");
  const showRows = keyedList(body, makeRow, keyOf);
  return {
    node: el("div.card.scrolls", grid, empty),
    show(items, text = emptyText) {
      showRows(items);
      grid.hidden = !items.length;
      showText(empty, items.length ? "" : text);
    },
  };
}
