// The jobs, filtered and paged, and the choice of runs to compare.

import { MOST_LOOKS } from "../charts/board.js";
import { get } from "../page/api.js";
import { button, el, select, setEnabled, setText, showText } from "../page/dom.js";
import { counted, moment, number, runTime } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { rememberQuery, searchOf, wholeNumber } from "../page/route.js";
import { ACTIVE_STATES, FINAL_STATES, progressBar, stateBadge } from "../page/status.js";
import { table } from "../page/table.js";
import { clipped, plain } from "../page/text.js";

const PAGE = 25;
const STATES = {
  "": "Any state",
  ...Object.fromEntries(["active", ...ACTIVE_STATES, ...FINAL_STATES].map((each) => [each, each])),
};

function result(reward, loss) {
  if (reward != null) return `reward ${number(reward, 3)}`;
  return loss == null ? "" : `loss ${number(loss, 3)}`;
}

function jobRow(job, picked, pick) {
  const onchange = () => pick([job.id], box.checked);
  const box = el("input", { type: "checkbox", "aria-label": `Compare ${job.name} ${job.id}`, onchange });
  const [badge, progress, note] = [stateBadge(), progressBar(), el("div.note.clipped")];
  const [training, heldOut, took] = [el("td.number.wide"), el("td.number.wide"), el("td.number.wide")];
  const link = clipped("a.job-name", job.name, { href: `#/jobs/${job.id}` });
  return {
    node: el(
      "tr",
      el("td.pick", box),
      el("td.job", el("div.named", link, el("code.muted", job.id)), note),
      el("td", badge.node),
      el("td", progress.node),
      training,
      heldOut,
      el("td.muted.wide.tight", moment(job.submitted_at)),
      took,
    ),
    update(now) {
      box.checked = picked.has(job.id);
      badge.update(now);
      progress.update(now);
      showText(note, (note.title = plain(now.error)));
      setText(training, result(now.reward_mean, now.loss));
      setText(heldOut, result(now.eval_reward, now.eval_loss));
      setText(took, runTime(now) ?? "");
    },
  };
}

export function jobListView(query) {
  const picked = new Set(query.getAll("pick"));
  // The API pages only towards older jobs, so the way back is kept here.
  const cursors = query.getAll("cursor").map(wholeNumber).filter(Boolean);
  let [next, listed] = [null, []];

  const remember = () => rememberQuery({ name: name.value, state: state.value, cursor: cursors, pick: [...picked] });
  const change = (action) => () => {
    action();
    next = null;
    remember();
    refreshNow();
  };
  const filter = change(() => cursors.splice(0));
  const name = el("input", {
    type: "search",
    placeholder: "Filter by name or id",
    "aria-label": "Name",
    maxlength: 100,
  });
  const state = select("State", STATES, query.get("state"), filter);
  name.addEventListener("input", filter);
  name.value = (query.get("name") ?? "").slice(0, 100);

  const compare = button("", () => (location.hash = `#/compare${searchOf({ job: [...picked] })}`), ".primary");
  const clear = button("Clear", () => pick([...picked], false));
  const pickListed = () =>
    pick(
      listed.map((job) => job.id),
      all.checked,
    );
  const all = el("input", { type: "checkbox", "aria-label": "Compare all on this page", onchange: pickListed });
  function showPicked() {
    const isTooMany = picked.size > MOST_LOOKS;
    const label = picked.size > 1 ? `Compare ${picked.size} runs` : "Tick runs to compare";
    setText(compare, isTooMany ? `Compare at most ${MOST_LOOKS} runs` : label);
    setEnabled(compare, picked.size > 1 && !isTooMany);
    clear.hidden = !picked.size;
    all.checked = listed.length > 0 && listed.every((job) => picked.has(job.id));
  }
  function pick(ids, isPicked) {
    for (const id of ids) picked[isPicked ? "add" : "delete"](id);
    remember();
    if (listed.length) jobs.show(listed);
    showPicked();
  }
  showPicked();

  const headings = [el("th.pick", all), "Job", "State", "Progress", "#Training", "#Held-out", "Submitted", "#Run time"];
  const jobs = table(
    headings,
    "",
    (job) => jobRow(job, picked, pick),
    (job) => job.id,
  );
  const newer = button(
    "Newer",
    change(() => cursors.pop()),
  );
  const older = button(
    "Older",
    change(() => next === null || cursors.push(next)),
  );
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
      [next, listed] = [reply.next, reply.jobs];
      jobs.show(listed, isFiltered ? "No job matches." : "No jobs yet. Start one with: paceline submit JOB");
      showPicked();
      setText(total, counted(reply.total, "job"));
      setText(page, `Page ${cursors.length + 1}`);
      setEnabled(newer, cursors.length > 0);
      setEnabled(older, next !== null);
      pager.hidden = !cursors.length && next === null;
    },
  };
}
