// Draws lines with uPlot, which the page loads as a global.

import { el } from "../page/dom.js";
import { number, whole } from "../page/format.js";
import { columnsOf } from "./lines.js";

// Each line is four of uPlot's series, in the order in which they are drawn.
const FIELDS = ["low", "high", "value", "shown"];
const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]];
const MOST_DOTS = 30;
const MOST_RAW_LINES = 4; // More would bury the smoothed ones.
const FONT = "11px system-ui, sans-serif";

// A canvas needs plain colours, and the style sheet's depend on the theme.
function resolved(className) {
  const probe = document.body.appendChild(el("i", { class: `probe ${className}` }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

const palette = new Map();
const forgetColours = () => palette.clear();
addEventListener("themechange", forgetColours);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => dispatchEvent(new Event("themechange")));

function colourOf(className, opacity = 1) {
  if (!palette.has(className)) palette.set(className, resolved(className));
  return palette.get(className).replace(")", `, ${opacity})`);
}

// A value between two gaps has no line to show it, so it gets a dot. So do all values of a short series.
function dotted(chart, index) {
  const [[steps], values, { min, max }] = [chart.data, chart.data[index], chart.scales.x];
  const own = [...values.keys()].filter((at) => values[at] !== undefined);
  const drawn = own.filter((at) => values[at] !== null && steps[at] >= min && steps[at] <= max);
  if (drawn.length <= MOST_DOTS) return drawn;
  return own.filter(
    (at, place) => values[at] != null && values[own[place - 1]] == null && values[own[place + 1]] == null,
  );
}

function seriesOf({ look }, { isSmoothed, isStacked }, count) {
  const colour = (opacity) => () => colourOf(`colour-${look.colour}`, opacity);
  const edge = { stroke: "transparent", pxAlign: 0, points: { show: false } };
  const dash = DASHES[look.dash].map((size) => size * devicePixelRatio);
  const points = { show: false, filter: dotted, size: 5, width: 0, fill: colour(1) };
  return [
    edge,
    edge,
    { ...edge, show: isSmoothed && !isStacked && count <= MOST_RAW_LINES, stroke: colour(0.25) },
    { stroke: colour(1), width: isStacked ? 1 : 1.75, pxAlign: 0, dash, points },
  ];
}

// Shares and counts are read against zero. Anything else fills the height.
function valueRange(low, high, { isLog, startsAtZero, unit }) {
  if (low == null) return isLog ? [0.1, 1] : [0, 1];
  if (isLog) return uPlot.rangeLog(low, high, 10, false);
  if (!startsAtZero) return high === 0 && low === 0 ? [0, 1] : uPlot.rangeNum(low, high, 0.1, true);
  return [0, unit === "share" ? Math.min(1.02, Math.max(0.1, 1.1 * high)) : Math.max(1e-9, 1.1 * high || 1)];
}

function axesOf({ unit, isLog }) {
  const common = { font: FONT, stroke: () => colourOf("label"), ticks: { show: false }, gap: 4 };
  const grid = { stroke: () => colourOf("rule"), width: 1 };
  if (isLog) grid.filter = (chart, ...rest) => chart.axes[1].filter(chart, ...rest); // Only labels get a line.
  const wholeSteps = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((each) => each * 10 ** power)).flat();
  const stepLabel = (step, spacing) => (spacing >= 1000 && step ? `${whole(step / 1000)}k` : whole(step));
  const valueLabel = (value) => (unit === "share" ? `${number(100 * value, 6)}%` : number(value, 6));
  return [
    {
      ...common,
      grid: { show: false },
      size: 24,
      space: 56,
      incrs: wholeSteps,
      values: (_, steps, axis, space, spacing) => steps.map((step) => stepLabel(step, spacing)),
    },
    {
      ...common,
      grid,
      space: 32,
      values: (_, values) => values.map((value) => (value == null ? "" : valueLabel(value))),
      size: (_, labels) => 10 + 7 * Math.max(4, ...(labels ?? []).map((label) => label.length)),
    },
  ];
}

// `onPoint` gets the step and the value under the pointer, or nothing once it has left.
export function plot(parent, { onPoint, onZoom }) {
  let chart, builtFrom, steps;

  function build(lines, style, data) {
    const pointed = () => {
      const { left, top } = chart.cursor;
      if (left < 0) onPoint();
      else if (chart.over.matches(":hover")) onPoint(chart.posToVal(left, "x"), chart.posToVal(top, "y"));
    };
    const selected = () => {
      const { left, width } = chart.select;
      chart.setSelect({ width: 0, height: 0 }, false);
      if (width) onZoom([chart.posToVal(left, "x"), chart.posToVal(left + width, "x")]);
    };
    const band = ({ look }, index) => ({
      series: [FIELDS.length * index + 2, FIELDS.length * index + 1],
      fill: () => colourOf(`colour-${look.colour}`, style.isStacked ? 0.55 : 0.3 / Math.sqrt(lines.length + 3)),
    });
    const options = {
      width: parent.clientWidth,
      height: parent.clientHeight,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: () => steps },
        y: { distr: style.isLog ? 3 : 1, range: (_, low, high) => valueRange(low, high, style) },
      },
      axes: axesOf(style),
      series: [{}, ...lines.flatMap((line) => seriesOf(line, style, lines.length))],
      bands: lines.map(band),
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 6, click: () => {} },
        sync: { key: "steps", filters: { pub: (type) => type === "mousemove" } },
      },
      hooks: { setCursor: [pointed], setSelect: [selected] },
    };
    chart?.destroy();
    chart = new uPlot(options, data, parent);
  }

  return {
    show(lines, style, [first, last]) {
      steps = first === last ? [first - 1, last + 1] : [first, last];
      const data = lines.length ? uPlot.join(lines.map((line) => columnsOf(line, FIELDS, style.isLog))) : [[]];
      // New values go into the chart that is there, so that a drag under way survives them.
      const from = JSON.stringify([lines.map((line) => line.look), style, parent.clientWidth, parent.clientHeight]);
      if (from === builtFrom) chart.setData(data);
      else build(lines, style, data);
      builtFrom = from;
    },
    // Gives the place within `parent`.
    placeOf: (step, value) => [
      chart.over.offsetLeft + chart.valToPos(step, "x"),
      chart.over.offsetTop + chart.valToPos(value, "y"),
    ],
    redraw: () => chart?.redraw(false),
    destroy: () => chart?.destroy(),
  };
}
