// The runs of a comparison, with the settings in which they differ and their results. Each column sorts.

import { failedShare, meanOf } from "../charts/highlights.js";
import { swatch } from "../charts/readout.js";
import { el, keyedList } from "../page/dom.js";
import { number, percent, whole } from "../page/format.js";
import { currentRoute, jobAddress, rememberQuery } from "../page/route.js";
import { asText, clipped } from "../page/text.js";
import { settingText } from "../tabs/settings.js";

const OWN_TO_EACH = ["name", "output"];
const newest = (figure) => (run) => run.totals[figure]?.newest;

function withError(error) {
  return (value, run) => [
    number(value, 3),
    run.totals[error] && el("span.muted", ` ± ${number(run.totals[error].newest, 2)}`),
  ];
}

// `best` is the sign of the better direction.
const RESULTS = [
  {
    key: "held_out",
    title: "Held-out reward",
    of: newest("eval/reward_mean"),
    best: 1,
    shown: withError("eval/reward_stderr"),
  },
  { key: "best", title: "Best held-out", of: (run) => run.totals["eval/reward_mean"]?.greatest, best: 1 },
  { key: "accuracy", title: "Held-out pass@1", of: newest("eval/pass_at/1"), best: 1, shown: percent },
  { key: "held_out_loss", title: "Held-out loss", of: newest("eval/loss"), best: -1 },
  { key: "preference", title: "Held-out accuracy", of: newest("eval/metrics/accuracy"), best: 1, shown: percent },
  { key: "reward", title: "Reward", of: newest("reward_mean"), best: 1 },
  { key: "loss", title: "Loss", of: (run) => (run.totals.reward_mean ? undefined : newest("loss")(run)) },
  {
    key: "failed",
    title: "Failed",
    of: (run) => failedShare(run.totals),
    shown: (share) => el(share ? "b.danger" : "span", percent(share)),
  },
  { key: "truncated", title: "Truncated", of: (run) => meanOf(run.totals.truncated_share), shown: percent },
].map((column) => ({ kind: "number", shown: (value) => number(value, 3), ...column }));

const RUN = [
  {
    key: "run",
    title: "Run",
    kind: "run",
    of: (run) => run.label,
    shown: (label, run) => el("div", swatch(run.look), clipped("a.job-name", label, { href: jobAddress(run.job.id) })),
  },
  {
    key: "state",
    title: "State",
    kind: "tight",
    of: (run) => run.job.state,
    shown: (state) => el("span.state", { "data-state": state }, state),
  },
  { key: "step", title: "Step", kind: "number", of: (run) => run.job.step, shown: whole },
];

function differing(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].filter(
    (key) => !OWN_TO_EACH.includes(key),
  );
  const shown = (value) => clipped("code", settingText(value));
  return keys
    .filter((key) => new Set(runs.map((run) => JSON.stringify(run.settings[key] ?? null))).size > 1)
    .map((key) => ({ key: `set.${key}`, title: key, kind: "setting", of: (run) => run.settings?.[key], shown }));
}

// Missing values come last, in either direction.
function ordered(runs, { of }, direction) {
  return runs.toSorted((one, other) => {
    const [a, b] = [of(one), of(other)];
    if (a == null || b == null) return (a == null) - (b == null);
    const isNumeric = typeof a === "number" && typeof b === "number";
    return direction * (isNumeric ? a - b : asText(a).localeCompare(asText(b), undefined, { numeric: true }));
  });
}

export function runTable() {
  let sort = currentRoute().query.get("sort") ?? ""; // a column's key, after "-" to descend
  let [runs, columns] = [[], []];

  function heading({ key, title, kind, best }) {
    function onclick() {
      const [first, second] = best > 0 ? [`-${key}`, key] : [key, `-${key}`];
      sort = sort === first ? second : first;
      rememberQuery({ sort });
      draw();
    }
    const node = el(`th.${kind}`, { scope: "col" }, clipped("button", title, { type: "button", onclick }));
    return { node, update: () => (node.ariaSort = { [key]: "ascending", [`-${key}`]: "descending" }[sort] ?? null) };
  }

  function isBest(run, { of, best }) {
    const others = runs.map(of).filter((value) => value != null);
    return best && others.every((value) => best * value <= best * of(run)) && others.some((value) => value !== of(run));
  }

  function row(run) {
    const cell = (column) => {
      const value = column.of(run);
      const isMissing = value === undefined || (value === null && column.kind !== "setting");
      const classes = !isMissing && isBest(run, column) ? `${column.kind}.best` : column.kind;
      return el(`td.${classes}`, isMissing ? "–" : column.shown(value, run));
    };
    return el("tr", columns.map(cell));
  }

  function draw() {
    const column = columns.find(({ key }) => key === sort.replace(/^-/, ""));
    showHeadings(columns);
    showRows((column ? ordered(runs, column, sort.startsWith("-") ? -1 : 1) : runs).map(row));
  }

  const [headings, body] = [el("tr"), el("tbody")];
  const showHeadings = keyedList(headings, heading, ({ key }) => key);
  const showRows = keyedList(
    body,
    (made) => made,
    (made) => made.outerHTML,
  );
  const same = el("p.muted", { hidden: true }, "These runs have the same settings.");
  const node = el(
    "div.stack",
    { hidden: true },
    el("div.card.scrolls.run-table", el("table", el("thead", headings), body)),
    same,
  );
  return {
    node,
    show(newRuns) {
      runs = newRuns;
      const known = runs.filter((run) => run.settings);
      const settings = differing(known);
      columns = [...RUN, ...RESULTS.filter(({ of }) => runs.some((run) => of(run) != null))];
      // A sweep's few keys belong beside the names. Many would push the results off the screen.
      columns.splice(settings.length > 4 ? columns.length : 1, 0, ...settings);
      [node.hidden, same.hidden] = [!runs.length, known.length < 2 || settings.length > 0];
      draw();
    },
  };
}
