// One chart's card: title, plot, and a legend whose entries hide their series.

import { el, keyedList, setText } from "./dom.js";
import { number } from "./format.js";
import { plot } from "./plot.js";
import { readout } from "./readout.js";

export function chartCard({ key, title, unit }) {
  const canvas = el("div.canvas");
  const label = `${title} by step. The arrow keys read its values.`;
  const surface = el("div.plot", { tabindex: 0, role: "group", "aria-label": label }, canvas);
  const values = readout(surface);
  const legend = el("div.legend");
  const hidden = new Set();
  let chart, drawnFrom;
  surface.append(values.node);

  function draw() {
    const { clientWidth: width, clientHeight: height } = surface;
    const from = JSON.stringify([chart, width, height, [...hidden]]);
    if (!width || from === drawnFrom) return;
    drawnFrom = from;
    const series = chart.series.filter((each) => !hidden.has(each.name));
    const picture = plot(series, { isStacked: chart.kind === "stacked", steps: chart.steps, width, height });
    canvas.replaceChildren(picture.node);
    values.attach(picture, series);
  }

  function entry({ name, look }) {
    const onclick = () => {
      if (!hidden.delete(name)) hidden.add(name);
      node.setAttribute("aria-pressed", !hidden.has(name));
      draw();
    };
    const newest = el("b");
    const node = el(
      "button",
      { "aria-pressed": String(!hidden.has(name)), title: `Show or hide ${name}`, onclick },
      el("i", { class: `swatch ${look}` }),
      el("span.name", name),
      newest,
    );
    return { node, update: ({ points }) => setText(newest, number(points.at(-1)[1], 3)) };
  }

  const showLegend = keyedList(legend, entry, ({ name, look }) => `${look} ${name}`);
  new ResizeObserver(draw).observe(surface);
  const caption = el("figcaption", el("h2", title), el("span.muted", unit));
  return {
    node: el("figure.card.chart", { "data-chart": key }, caption, surface, legend),
    update(newChart) {
      chart = newChart;
      showLegend(chart.series);
      draw();
    },
  };
}
