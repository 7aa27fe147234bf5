// Several runs in one table and one set of charts, with a chart for each figure and a line for each run.

import { chartBoard, lookOf, MOST_LOOKS } from "../charts/board.js";
import { swatch } from "../charts/readout.js";
import { get, Refusal } from "../page/api.js";
import { el, keyedList, setText, showText, toggle } from "../page/dom.js";
import { counted } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { searchOf } from "../page/route.js";
import { clipped, plain } from "../page/text.js";
import { samplesAddress } from "../tabs/samples.js";
import { settingsOf } from "../tabs/settings.js";
import { runTable } from "./run-table.js";

function overlaid(runs, hidden) {
  const charts = new Map();
  const alike = Map.groupBy(
    runs.flatMap((run) => run.charts),
    (chart) => chart.key,
  );
  const figuresIn = (charts) => new Set(charts.flatMap((chart) => chart.series.map((each) => each.figure)));
  const split = new Set([...alike].filter(([, own]) => figuresIn(own).size > 1).map(([key]) => key));
  for (const run of runs) {
    const line = { name: run.label, look: run.look, samplesAt: samplesAddress(run.job.id, run.totals) };
    for (const chart of run.charts) {
      for (const series of chart.series) {
        const own = split.has(chart.key)
          ? { key: series.figure, title: `${chart.title}: ${series.name}` }
          : { key: chart.key };
        if (!charts.has(own.key)) charts.set(own.key, { ...chart, ...own, kind: "lines", series: [] });
        if (!hidden.has(run.job.id)) charts.get(own.key).series.push({ ...series, ...line });
      }
    }
  }
  return [...charts.values()];
}

export function compareView(query) {
  const chosen = [...new Set(query.getAll("job"))].filter(Boolean);
  const ids = chosen.slice(0, MOST_LOOKS);
  const [loaded, hidden] = [new Map(), new Set()];
  let runs = [];

  // A run's records change only as it moves on, and a comparison may have dozens.
  async function load(id, index) {
    try {
      const job = await get([id]);
      const zoom = board.zoom();
      const version = JSON.stringify([job.state, job.step, job.finished_at, zoom]);
      if (loaded.get(id)?.version !== version) {
        const [charts, settings] = await Promise.all([get([id, "charts"], zoom), settingsOf(id)]);
        loaded.set(id, { version, ...charts, settings });
      }
      return { job, ...loaded.get(id), look: lookOf(index) };
    } catch (error) {
      if (error instanceof Refusal) return { problem: plain(`${id} is left out: ${error.message}`) };
      throw error;
    }
  }

  function legendEntry({ job, label, look }) {
    const show = (isShown) => {
      hidden[isShown ? "delete" : "add"](job.id);
      board.show(overlaid(runs, hidden));
    };
    return toggle([swatch(look), clipped("span", label)], show, { isPressed: !hidden.has(job.id) });
  }

  const [legend, count, problems] = [el("div.legend.runs"), el("span.muted"), el("p.notice.warning", { hidden: true })];
  const showLegend = keyedList(legend, legendEntry, (run) => `${run.job.id} ${run.label}`);
  const board = chartBoard(ids.length ? "None of these runs has finished a step." : "No run is chosen.", {
    onZoom: refreshNow,
    legend,
  });
  const results = runTable();
  const back = el("a", { href: `#/${searchOf({ pick: chosen })}` }, "Choose runs");
  const excess = `A comparison shows ${MOST_LOOKS} runs at most, so ${chosen.length - ids.length} of these ${chosen.length} are left out.`;
  return {
    node: el("div.stack", el("div.row", el("h1", "Comparison"), count, back), problems, results.node, board.node),
    close: board.close,
    async refresh() {
      const all = await Promise.all(ids.map(load));
      runs = all.filter((run) => run.job);
      for (const run of runs) {
        const isShared = runs.some((other) => other !== run && other.job.name === run.job.name);
        run.label = isShared ? `${run.job.name} ${run.job.id.slice(0, 6)}` : run.job.name;
      }
      showText(
        problems,
        [chosen.length > ids.length && excess, ...all.map((run) => run.problem)].filter(Boolean).join("\n"),
      );
      setText(count, counted(runs.length, "run"));
      results.show(runs);
      showLegend(runs);
      board.show(overlaid(runs, hidden));
    },
  };
}
