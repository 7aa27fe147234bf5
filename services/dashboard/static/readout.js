// The values at one step of a chart, chosen with the pointer or the arrow keys.

import { el, svg } from "./dom.js";
import { number, whole } from "./format.js";

function nearest(items, distance) {
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best));
}

export function readout(surface) {
  const box = el("div.readout", { role: "status", hidden: true });
  const marks = svg("g");
  let [picture, series, steps, chosen] = [null, [], [], null];

  function row(each, index) {
    const { points } = each;
    // A run that ended long before this step has no value here.
    const reach = points.length > 1 ? (points.at(-1)[0] - points[0][0]) / (points.length - 1) / 2 : 0;
    if (chosen < points[0][0] - reach || chosen > points.at(-1)[0] + reach) return null;
    const point = nearest(points, ([step]) => Math.abs(step - chosen));
    const [step, mean, least, greatest] = point;
    const cy = picture.y(picture.drawn[index].points[points.indexOf(point)][1]);
    marks.append(svg("circle", { class: `marker ${each.look}`, cx: picture.x(step), cy, r: 4 }));
    const notes = [
      least < greatest && `${number(least, 3)} to ${number(greatest, 3)}`,
      Math.round(step) !== Math.round(chosen) && `at ${whole(step)}`,
    ];
    return el(
      "div",
      el("i", { class: `swatch ${each.look}` }),
      el("span.name", each.name),
      el("span.muted", notes.filter(Boolean).join(", ")),
      el("b", number(mean)),
    );
  }

  function choose(step) {
    chosen = step == null || !steps.length ? null : nearest(steps, (each) => Math.abs(each - step));
    box.hidden = chosen === null;
    marks.replaceChildren();
    if (chosen === null) return;
    const x = picture.x(chosen);
    marks.append(svg("line", { class: "cursor", x1: x, x2: x, y1: picture.top, y2: picture.bottom }));
    box.replaceChildren(el("strong", `Step ${whole(chosen)}`), ...series.map(row).filter(Boolean));
    const beside = x > picture.width / 2 ? x - 12 - box.offsetWidth : x + 12;
    box.style.left = `${Math.max(0, Math.min(beside, picture.width - box.offsetWidth))}px`;
  }

  function point(event) {
    const x = event.clientX - surface.getBoundingClientRect().left;
    if (steps.length) choose(nearest(steps, (step) => Math.abs(picture.x(step) - x)));
  }

  surface.addEventListener("pointermove", point);
  surface.addEventListener("pointerdown", point);
  // A finger leaves as soon as it is lifted, which is when the read-out can be seen.
  surface.addEventListener("pointerleave", (event) => event.pointerType !== "touch" && choose(null));
  surface.addEventListener("focus", () => choose(chosen ?? steps.at(-1)));
  surface.addEventListener("blur", () => choose(null));
  surface.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return choose(null);
    const [last, stride] = [steps.length - 1, event.shiftKey ? 10 : 1];
    const now = chosen === null ? last : steps.indexOf(chosen);
    const next = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: last }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(steps[Math.max(0, Math.min(last, next))]);
  });

  return {
    node: box,
    attach(newPicture, newSeries) {
      [picture, series] = [newPicture, newSeries];
      steps = [...new Set(series.flatMap((each) => each.points.map(([step]) => step)))].sort((a, b) => a - b);
      picture.node.append(marks);
      choose(chosen);
    },
  };
}
