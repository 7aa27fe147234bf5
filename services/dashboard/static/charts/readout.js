// The values at one step of a chart, chosen with the pointer or the arrow keys.

import { el } from "../page/dom.js";
import { number, percent, whole } from "../page/format.js";
import { clipped } from "../page/text.js";

const MOST_ROWS = 12;

export const swatch = ({ colour, dash }) => el("i", { class: `swatch colour-${colour} dash-${dash}` });
export const inUnit = (value, unit) => (unit === "share" ? percent(value) : number(value));

function nearest(items, distance) {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
}

// A line has no value in a gap, or well past its ends.
function rowAt({ rows, gaps }, step) {
  const row = nearest(rows, (each) => Math.abs(each.step - step));
  if (!row || gaps.some((gap) => Math.abs(gap - step) < Math.abs(row.step - step))) return null;
  const reach = rows.length > 1 ? (rows.at(-1).step - rows[0].step) / (rows.length - 1) / 2 : 0;
  return step < rows[0].step - reach || step > rows.at(-1).step + reach ? null : row;
}

function notesOn(row, step, { isStacked, isSmoothed, unit }) {
  const notes = [
    row.error !== null && `± ${inUnit(row.error, unit)}`,
    row.error === null && !isStacked && row.low < row.high && `${inUnit(row.low, unit)} to ${inUnit(row.high, unit)}`,
    isSmoothed && !isStacked && `smoothed ${inUnit(row.shown, unit)}`,
    Math.round(row.step) !== Math.round(step) && `at ${whole(row.step)}`,
  ];
  return notes.filter(Boolean).join(", ");
}

export function readout(surface, placeOf) {
  const [box, markers] = [el("div.readout", { role: "status", hidden: true }), el("div")];
  let [lines, style, steps, pointed, chosen] = [[], {}, [], [], null];

  function entry({ line, row }, step, isChosen) {
    const notes = el("span.muted", row ? notesOn(row, step, style) : "no value");
    const value = el("b", row ? inUnit(row.value, style.unit) : "");
    return el(isChosen ? "div.chosen" : "div", swatch(line.look), clipped("span", line.name), value, notes);
  }

  function marker({ line, row }) {
    const [node, [left, top]] = [el("i", { class: `marker colour-${line.look.colour}` }), placeOf(row.step, row.shown)];
    Object.assign(node.style, { left: `${left}px`, top: `${top}px` });
    return top >= 0 && top <= surface.clientHeight ? [node] : [];
  }

  function point(near, height = Infinity) {
    pointed = [near, height];
    const step = near == null ? undefined : nearest(steps, (each) => Math.abs(each - near));
    box.hidden = step === undefined;
    markers.replaceChildren();
    chosen = null;
    if (box.hidden) return;
    const all = lines.map((line) => ({ line, row: rowAt(line, step) }));
    const present = all.filter(({ row }) => row);
    const closest = nearest(present, ({ row }) => Math.abs(row.shown - height));
    chosen = { step, line: closest?.line, row: closest?.row };
    // In the order of the lines on the screen, and of many only those around the pointer.
    all.sort((a, b) => (b.row?.shown ?? -Number.MAX_VALUE) - (a.row?.shown ?? -Number.MAX_VALUE));
    const start = Math.max(0, Math.min(all.indexOf(closest) - MOST_ROWS / 2, all.length - MOST_ROWS));
    const rows = all
      .slice(start, start + MOST_ROWS)
      .map((each) => entry(each, step, all.length > 1 && each === closest));
    const more = all.length > MOST_ROWS ? `and ${all.length - MOST_ROWS} more. ` : "";
    const hint = closest?.line.samplesAt ? "Click for the samples" : "";
    box.replaceChildren(el("strong", `Step ${whole(step)}`), ...rows, el("p.muted", more + hint));
    markers.append(...present.flatMap(marker));
    const [x] = placeOf(step, 1);
    const beside = x > surface.clientWidth / 2 ? x - 14 - box.offsetWidth : x + 14;
    const origin = surface.getBoundingClientRect().left;
    const room = document.documentElement.clientWidth - 4 - origin - box.offsetWidth;
    box.style.left = `${Math.max(4 - origin, Math.min(beside, room))}px`;
  }

  surface.append(markers, box);
  surface.addEventListener("focus", () => chosen || point(steps.at(-1)));
  surface.addEventListener("blur", () => point());
  surface.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return point();
    const [last, stride] = [steps.length - 1, event.shiftKey ? 10 : 1];
    const now = chosen ? steps.indexOf(chosen.step) : last;
    const next = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: last }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(steps[Math.max(0, Math.min(last, next))]);
  });

  return {
    point,
    chosen: () => chosen,
    attach(newLines, newStyle, [first, last]) {
      [lines, style] = [newLines, newStyle];
      const all = new Set(lines.flatMap(({ rows, gaps }) => [...rows.map((row) => row.step), ...gaps]));
      steps = [...all].filter((step) => step >= first && step <= last).sort((a, b) => a - b);
      point(...pointed);
    },
  };
}
