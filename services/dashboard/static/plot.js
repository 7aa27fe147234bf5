// Draws one chart's series as SVG. A point is [step, mean, least, greatest].

import { svg } from "./dom.js";
import { projection, stepAxis, valueAxis } from "./scales.js";

const MOST_DOTS = 25;

// Each point becomes [step, top, bottom, top], so that a layer is drawn like a band.
function stack(series) {
  const reached = new Map();
  return series.map((each) => ({
    ...each,
    points: each.points.map(([step, mean]) => {
      const bottom = reached.get(step) ?? 0;
      reached.set(step, bottom + mean);
      return [step, bottom + mean, bottom, bottom + mean];
    }),
  }));
}

function trace(points, column, x, y) {
  return points.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`).join(" ");
}

function area(kind, points, x, y) {
  const outline = `${trace(points, 3, x, y)} ${trace(points.toReversed(), 2, x, y)}`;
  return svg("polygon", { class: kind, points: outline });
}

function layer(points, x, y) {
  if (points.length > 1) return area("layer", points, x, y);
  const [[step, top, bottom]] = points; // An area of one step would have no width.
  return svg("rect", { class: "layer", x: x(step) - 14, width: 28, y: y(top), height: y(bottom) - y(top) });
}

function curve(points, x, y) {
  const dot = ([step, mean]) => svg("circle", { class: "dot", cx: x(step), cy: y(mean), r: 2.5 });
  return [
    points.some(([, , least, greatest]) => least < greatest) && area("band", points, x, y),
    svg("polyline", { class: "line", points: trace(points, 1, x, y) }),
    points.length <= MOST_DOTS && points.map(dot),
  ];
}

export function plot(series, { isStacked, steps, width, height }) {
  const drawn = isStacked ? stack(series) : series;
  const points = drawn.flatMap((each) => each.points);
  const low = points.reduce((least, point) => Math.min(least, point[2]), Infinity);
  const high = points.reduce((greatest, point) => Math.max(greatest, point[3]), -Infinity);
  const values = points.length ? valueAxis(low, high, height / 45) : valueAxis(0, 1, 1);
  const left = 12 + 7 * Math.max(3, ...values.ticks.map((tick) => values.label(tick).length));
  const [right, top, bottom] = [width - 14, 8, height - 22];
  const across = stepAxis(...steps, Math.max(2, (right - left) / 60));
  const [x, y] = [projection(across, left, right), projection(values, bottom, top)];
  const node = svg(
    "svg",
    { width, height, "aria-hidden": "true" },
    values.ticks.map((tick) => [
      svg("line", { class: tick ? "rule" : "rule zero", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { class: "value-tick", x: left - 7, y: y(tick) + 4 }, values.label(tick)),
    ]),
    across.ticks.map((tick) => [
      svg("line", { class: "rule zero", x1: x(tick), x2: x(tick), y1: bottom, y2: bottom + 4 }),
      svg("text", { class: "step-tick", x: x(tick), y: bottom + 17 }, across.label(tick)),
    ]),
    drawn.map((each) => svg("g", { class: each.look }, (isStacked ? layer : curve)(each.points, x, y))),
  );
  return { node, drawn, x, y, top, bottom, width };
}
