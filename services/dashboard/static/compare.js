// Several runs in one set of charts. The colour tells the run, and the dashes tell the series.

import { get, Refusal } from "./api.js";
import { chartGrid, COLOURS } from "./chart-grid.js";
import { el, keyedList, showText } from "./dom.js";
import { searchOf } from "./route.js";
import { progressBar, stateBadge } from "./status.js";

const DASHES = 4;

// Stacks cannot be overlaid, so each run gives the sum of its layers.
function summed(chart) {
  const sums = new Map();
  for (const [step, mean] of chart.series.flatMap((each) => each.points)) {
    sums.set(step, (sums.get(step) ?? 0) + mean);
  }
  const points = [...sums].map(([step, sum]) => [step, sum, sum, sum]);
  return { ...chart, title: "Time per step", kind: "lines", series: [{ name: "total", points }] };
}

function overlaid(runs) {
  const charts = new Map();
  for (const run of runs) {
    for (const chart of run.charts.map((each) => (each.kind === "stacked" ? summed(each) : each))) {
      if (!charts.has(chart.key)) charts.set(chart.key, { ...chart, series: [] });
      charts.get(chart.key).series.push(...chart.series.map((series) => ({ ...series, run })));
    }
  }
  return [...charts.values()].map((chart) => {
    const names = [...new Set(chart.series.map((each) => each.name))];
    const series = chart.series.map(({ name, points, run }) => ({
      name: names.length > 1 ? `${run.label} · ${name}` : run.label,
      look: `${run.look} dash-${names.indexOf(name) % DASHES}`,
      points,
    }));
    return { ...chart, series };
  });
}

function runChip({ job, label, look }) {
  const parts = [stateBadge(), progressBar()];
  const link = el("a.job-name", { href: `#/jobs/${job.id}` }, label);
  return {
    node: el("div.card.row.run", el("i", { class: `swatch ${look}` }), link, parts.map((part) => part.node)),
    update: (run) => parts.forEach((part) => part.update(run.job)),
  };
}

async function load(id, index) {
  try {
    const [job, { charts }] = await Promise.all([get([id]), get([id, "charts"])]);
    return { job, charts, look: `colour-${index}` };
  } catch (error) {
    if (error instanceof Refusal) return { problem: `${id} is left out: ${error.message}` };
    throw error;
  }
}

export function compareView(query) {
  const ids = [...new Set(query.getAll("job"))].filter(Boolean).slice(0, COLOURS);
  const [chips, problems] = [el("div.row"), el("p.notice.warning", { hidden: true })];
  const showChips = keyedList(chips, runChip, (run) => `${run.job.id} ${run.label}`);
  const grid = chartGrid(ids.length ? "None of these runs has finished a step." : "No run is chosen.");
  const back = el("a", { href: `#/${searchOf({ pick: ids })}` }, "Choose runs");
  return {
    node: el("div.stack", el("div.row", el("h1", "Comparison"), back), chips, problems, grid.node),
    async refresh() {
      const loaded = await Promise.all(ids.map(load));
      const runs = loaded.filter((run) => run.job);
      for (const run of runs) {
        const isShared = runs.some((other) => other !== run && other.job.name === run.job.name);
        run.label = isShared ? `${run.job.name} ${run.job.id.slice(0, 6)}` : run.job.name;
      }
      showText(problems, loaded.flatMap((run) => run.problem ?? []).join("\n"));
      showChips(runs);
      grid.show(overlaid(runs));
    },
  };
}
