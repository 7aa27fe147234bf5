// All charts of a run, over one range of steps.

import { chartCard } from "./chart.js";
import { el, keyedList, showText } from "./dom.js";

export const COLOURS = 8;

export function chartGrid(emptyText) {
  const grid = el("div.charts");
  const empty = el("p.card.empty", "Loading…");
  const showCards = keyedList(grid, chartCard, (chart) => chart.key);
  const coloured = (series, index) => ({ look: `colour-${index % COLOURS}`, ...series });
  return {
    node: el("div", grid, empty),
    show(charts) {
      const ends = charts.flatMap((chart) => chart.series.flatMap(({ points }) => [points[0], points.at(-1)]));
      const all = ends.map(([step]) => step);
      const steps = [Math.floor(Math.min(...all)), Math.ceil(Math.max(...all))];
      showCards(charts.map((chart) => ({ ...chart, steps, series: chart.series.map(coloured) })));
      showText(empty, charts.length ? "" : emptyText);
    },
  };
}
