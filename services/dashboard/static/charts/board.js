// All charts in their sections, over one range of steps, under the controls that they share.

import { button, el, keyedList, setText, showText } from "../page/dom.js";
import { whole } from "../page/format.js";
import { currentRoute, rememberQuery, wholeNumber } from "../page/route.js";
import { chartCard } from "./card.js";

const COLOURS = 10;
const DASH_PATTERNS = 4;
export const MOST_LOOKS = COLOURS * DASH_PATTERNS;
const SECTIONS = ["Overview", "Rewards", "Held-out", "Held-out by slice", "Training", "Speed and memory", "Other"];
const FOLDED = ["Held-out by slice", "Other"];
const ALARMING = { failed: 3, truncated_share: 1, no_signal_share: 1 }; // colours by figure

export const lookOf = (index) => ({ colour: index % COLOURS, dash: Math.floor(index / COLOURS) % DASH_PATTERNS });

// Colours the series of one run's charts. `samplesAt` gives the address that a click on a point opens.
export function ofOneRun({ charts, totals }, samplesAt) {
  function styled(series, index) {
    const look = lookOf(ALARMING[series.figure] ?? index);
    return { ...series, look, samplesAt, newest: totals[series.figure].newest };
  }
  return charts.map((chart) => ({ ...chart, hasLegend: true, series: chart.series.map(styled) }));
}

function stepsOf(charts) {
  const ends = charts.flatMap((chart) => chart.series.flatMap(({ points }) => [points[0], points.at(-1)]));
  const steps = ends.filter(Boolean).map(([step]) => step);
  if (!steps.length) return [0, 1];
  return [Math.floor(steps.reduce((a, b) => Math.min(a, b))), Math.ceil(steps.reduce((a, b) => Math.max(a, b)))];
}

function matches(chart, words) {
  const text = [chart.title, chart.key, ...chart.series.map((each) => each.figure)].join(" ").toLowerCase();
  return words
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));
}

// The choices are kept in the address. After `onZoom`, a long run's points can be fetched in more detail.
export function chartBoard(emptyText, { onZoom = () => {}, legend = null } = {}) {
  const { query } = currentRoute();
  const [first, last] = [wholeNumber(query.get("first")), wholeNumber(query.get("last"))];
  const smoothing = Math.min(0.99, Math.max(0, Number(query.get("smoothing")) || 0));
  const choices = {
    smoothing,
    log: new Set(query.getAll("log")),
    zoom: first !== null && last > first ? { first, last } : null,
  };
  const cards = new Set();
  let charts = [];

  function onChoice() {
    choices.smoothing = Number(slider.value);
    const { first = null, last = null } = choices.zoom ?? {};
    rememberQuery({ find: find.value, smoothing: choices.smoothing || null, log: [...choices.log], first, last });
    draw();
  }

  function zoomTo(range) {
    choices.zoom = range && { first: Math.max(0, Math.floor(range[0])), last: Math.ceil(range[1]) };
    onChoice();
    onZoom();
  }

  function card(chart) {
    const made = chartCard(chart, choices, { onChoice, onZoom: zoomTo });
    cards.add(made);
    return made;
  }

  function section({ name }) {
    const [grid, count] = [el("div.charts"), el("span.muted")];
    const showCards = keyedList(grid, card, (chart) => chart.key);
    const node = el("details.section", { open: !FOLDED.includes(name) }, el("summary", el("h2", name), count), grid);
    return {
      node,
      update({ own }) {
        node.open ||= Boolean(find.value);
        setText(count, String(own.length));
        showCards(own);
      },
    };
  }

  function dropCards(isDropped) {
    for (const each of [...cards].filter(isDropped)) {
      each.destroy();
      cards.delete(each);
    }
  }

  function draw() {
    const { zoom } = choices;
    const steps = zoom ? [zoom.first, zoom.last] : stepsOf(charts);
    const found = charts.filter((chart) => matches(chart, find.value)).map((chart) => ({ ...chart, steps }));
    const all = SECTIONS.map((name) => ({ name, own: found.filter((chart) => chart.section === name) }));
    showSections(all.filter(({ own }) => own.length));
    dropCards((each) => !sections.contains(each.node));
    showText(empty, found.length ? "" : charts.length ? "No figure has this name." : emptyText);
    setText(amount, choices.smoothing.toFixed(2));
    showText(reset, zoom && `Steps ${whole(zoom.first)} to ${whole(zoom.last)} · Reset zoom`);
    [hint.hidden, bar.hidden] = [Boolean(zoom), !charts.length && !zoom && !legend];
  }

  const find = el("input", {
    type: "search",
    placeholder: "Find a figure",
    "aria-label": "Figure",
    value: query.get("find"),
    oninput: onChoice,
  });
  const slider = el("input", { type: "range", max: 0.99, step: 0.01, value: smoothing, oninput: onChoice });
  const [amount, hint] = [el("span.muted"), el("span.muted.wide", "Drag across a chart to zoom")];
  const reset = button("", () => zoomTo(null), ".primary");
  const controls = el("div.row", find, el("label", "Smoothing", slider), amount, el("span.spacer"), hint, reset);
  const bar = el("div.board-bar", { hidden: true }, controls, legend);
  const [sections, empty] = [el("div.stack"), el("p.card.empty", "Loading…")];
  const showSections = keyedList(sections, section, ({ name }) => name);
  return {
    node: el("div", bar, sections, empty),
    zoom: () => choices.zoom ?? {},
    show(newCharts) {
      charts = newCharts;
      draw();
    },
    close: () => dropCards(() => true),
  };
}
