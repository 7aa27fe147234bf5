// The jobs, filtered and paged, and the choice of runs to compare.

import { get } from "./api.js";
import { COLOURS } from "./chart-grid.js";
import { button, el, setEnabled, setText, showText, table } from "./dom.js";
import { counted, duration, moment } from "./format.js";
import { refreshNow } from "./poll.js";
import { positiveInteger, rememberQuery, searchOf } from "./route.js";
import { ACTIVE_STATES, FINAL_STATES, progressBar, stateBadge } from "./status.js";

const PAGE = 25;

function jobRow(job, picked, onPick) {
  const onchange = () => onPick(job.id, box);
  const label = `Compare ${job.name} ${job.id}`;
  const box = el("input", { type: "checkbox", "aria-label": label, checked: picked.has(job.id), onchange });
  const [badge, progress, took, note] = [stateBadge(), progressBar(), el("td.number.wide"), el("div.note")];
  const newest = el("td.number.wide");
  const link = el("a.job-name", { href: `#/jobs/${job.id}` }, job.name);
  return {
    node: el(
      "tr",
      el("td.pick", box),
      el("td", link, " ", el("code.muted", job.id), note),
      el("td", badge.node),
      el("td", progress.node),
      newest,
      el("td.muted.wide.tight", moment(job.submitted_at)),
      took,
    ),
    update(now) {
      badge.update(now);
      progress.update(now);
      showText(note, now.error);
      const [name, value] = now.reward_mean == null ? ["loss", now.loss] : ["reward", now.reward_mean];
      setText(newest, value == null ? "" : `${name} ${value.toFixed(3)}`);
      const end = now.finished_at ? new Date(now.finished_at) : new Date();
      setText(took, duration((end - new Date(now.submitted_at)) / 1000));
    },
  };
}

export function jobListView(query) {
  const picked = new Set(query.getAll("pick"));
  // The API pages only towards older jobs, so the way back is kept here.
  const cursors = query.getAll("cursor").map(positiveInteger).filter(Boolean);
  let next = null;

  const remember = () => rememberQuery({ name: name.value, state: state.value, cursor: cursors, pick: [...picked] });
  const change = (action) => () => {
    action();
    next = null;
    remember();
    refreshNow();
  };
  const filter = change(() => cursors.splice(0));
  const name = el("input", { type: "search", placeholder: "Filter by name", "aria-label": "Name", maxlength: 100 });
  const state = el(
    "select",
    { "aria-label": "State", onchange: filter },
    el("option", { value: "" }, "Any state"),
    ["active", ...ACTIVE_STATES, ...FINAL_STATES].map((each) => el("option", each)),
  );
  name.addEventListener("input", filter);
  name.value = (query.get("name") ?? "").slice(0, 100);
  state.value = query.get("state") ?? "";
  if (state.selectedIndex < 0) state.value = "";

  const compare = button("", () => (location.hash = `#/compare${searchOf({ job: [...picked] })}`), ".primary");
  const clear = button("Clear", () => {
    picked.clear();
    for (const box of jobs.node.querySelectorAll("input")) box.checked = false;
    remember();
    showPicked();
  });
  function showPicked() {
    const isTooMany = picked.size > COLOURS;
    const label = picked.size > 1 ? `Compare ${picked.size} runs` : "Tick runs to compare";
    setText(compare, isTooMany ? `Compare at most ${COLOURS} runs` : label);
    setEnabled(compare, picked.size > 1 && !isTooMany);
    clear.hidden = !picked.size;
  }
  function pick(id, box) {
    picked[box.checked ? "add" : "delete"](id);
    remember();
    showPicked();
  }
  showPicked();

  const headings = ["", "Job", "State", "Progress", "#Newest", "Submitted", "#Elapsed"];
  const jobs = table(headings, "", (job) => jobRow(job, picked, pick), (job) => job.id);
  const newer = button("Newer", change(() => cursors.pop()));
  const older = button("Older", change(() => next === null || cursors.push(next)));
  const [total, page] = [el("span.muted"), el("span.muted")];
  const pager = el("div.row.end", { hidden: true }, page, newer, older);
  return {
    node: el(
      "div.stack.jobs",
      el("div.row", el("h1", "Jobs"), total),
      el("div.row", name, state, el("span.spacer"), clear, compare),
      jobs.node,
      pager,
    ),
    async refresh() {
      const states = state.value === "active" ? ACTIVE_STATES : state.value;
      const reply = await get([], { name: name.value, state: states, cursor: cursors.at(-1), limit: PAGE });
      const isFiltered = name.value || state.value || cursors.length;
      jobs.show(reply.jobs, isFiltered ? "No job matches." : "No jobs yet. Start one with: paceline submit JOB");
      next = reply.next;
      setText(total, counted(reply.total, "job"));
      setText(page, `Page ${cursors.length + 1}`);
      setEnabled(newer, cursors.length > 0);
      setEnabled(older, next !== null);
      pager.hidden = !cursors.length && next === null;
    },
  };
}
