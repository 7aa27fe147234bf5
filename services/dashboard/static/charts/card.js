// One chart's card: its title and switches, the plot, and a legend whose entries hide their series.

import { el, keyedList, setText, showText, toggle } from "../page/dom.js";
import { clipped, plain } from "../page/text.js";
import { linesOf } from "./lines.js";
import { plot } from "./plot.js";
import { inUnit, readout, swatch } from "./readout.js";

// `choices` are the board's: its `smoothing`, and the keys of the charts that have a `log` scale.
export function chartCard({ key, title, unit, description, kind, held_out: isHeldOut }, choices, { onChoice, onZoom }) {
  const label = `${plain(title)} by step. The arrow keys read its values.`;
  const canvas = el("div.canvas");
  const surface = el("div.plot", { tabindex: 0, role: "group", "aria-label": label }, canvas);
  const [legend, newest, lack] = [el("div.legend"), el("b.newest"), el("p.lack.muted", { hidden: true })];
  const hidden = new Set();
  const isStacked = kind === "stacked";
  let chart, drawnFrom, isDrag, tapped, isOnScreen;

  const picture = plot(canvas, {
    onPoint: (step, height) => values.point(step, height),
    onZoom(range) {
      isDrag = true;
      onZoom(range);
    },
  });
  const values = readout(surface, picture.placeOf);

  function draw() {
    if (!isOnScreen || !canvas.clientWidth) return;
    // Evaluations are few and far apart, so an average of them would only lag.
    const smoothing = isHeldOut ? 0 : choices.smoothing;
    const isLog = choices.log.has(key);
    const from = JSON.stringify([chart, smoothing, isLog, [...hidden], canvas.clientWidth, canvas.clientHeight]);
    if (from === drawnFrom) return;
    drawnFrom = from;
    const startsAtZero = isStacked || unit === "share" || unit === "samples";
    const style = { isStacked, isLog, isSmoothed: smoothing > 0, startsAtZero, unit };
    const lines = linesOf(
      chart.series.filter((each) => !hidden.has(each.name)),
      { isStacked, smoothing },
    );
    picture.show(lines, style, chart.steps);
    values.attach(lines, style, chart.steps);
    const isCut = isLog && lines.some((line) => line.rows.some((row) => row.shown <= 0));
    showText(lack, isCut ? "values ≤ 0 are left out" : "");
    surface.classList.toggle(
      "opens",
      lines.some((line) => line.samplesAt),
    );
  }

  function openSamples() {
    const { line, row } = values.chosen() ?? {};
    if (line?.samplesAt) location.hash = line.samplesAt(Math.round(row.step), isHeldOut);
  }

  surface.append(lack);
  surface.addEventListener("pointerdown", () => (isDrag = false));
  surface.addEventListener("keydown", (event) => event.key === "Enter" && openSamples());
  surface.addEventListener("click", (event) => {
    // A finger cannot hover, so its first tap only shows the values.
    const isFirstTap = event.pointerType === "touch" && tapped !== values.chosen()?.step;
    tapped = values.chosen()?.step;
    if (!isDrag && !isFirstTap) openSamples();
  });

  function entry({ name, look }) {
    const value = el("b");
    const show = (isShown) => {
      hidden[isShown ? "delete" : "add"](name);
      draw();
    };
    const node = toggle([swatch(look), clipped("span", name), value], show, { isPressed: !hidden.has(name) });
    return { node, update: (series) => setText(value, inUnit(series.newest, unit)) };
  }

  function setLog(isLog) {
    choices.log[isLog ? "add" : "delete"](key);
    onChoice();
  }

  const showLegend = keyedList(legend, entry, ({ name, look }) => JSON.stringify([name, look]));
  const enlarge = (isLarge) => node.classList.toggle("large", isLarge);
  const caption = el(
    "figcaption",
    el("h3.clipped", { title: description || plain(title) }, plain(title)),
    el("span.muted.tight", unit === "share" ? "" : unit),
    newest,
    isStacked ? null : toggle("log", setLog, { isPressed: choices.log.has(key), title: "Log scale" }),
    toggle("⤢", enlarge, { title: "Enlarge", "aria-label": "Enlarge" }),
  );
  const node = el("figure.card.chart", { "data-chart": key }, caption, surface, legend);
  // A comparison has thousands of lines, so a chart is drawn only once it is near the screen.
  const onSight = (sightings) => {
    isOnScreen = sightings.at(-1).isIntersecting;
    draw();
  };
  const observers = [new ResizeObserver(draw), new IntersectionObserver(onSight, { rootMargin: "1500px" })];
  for (const observer of observers) observer.observe(canvas);
  addEventListener("themechange", picture.redraw);
  return {
    node,
    update(newChart) {
      chart = newChart;
      const isSingle = chart.series.length === 1;
      showLegend(chart.hasLegend && !isSingle ? chart.series : []);
      setText(newest, chart.hasLegend && isSingle ? inUnit(chart.series[0].newest, unit) : "");
      draw();
    },
    destroy() {
      for (const observer of observers) observer.disconnect();
      removeEventListener("themechange", picture.redraw);
      picture.destroy();
    },
  };
}
