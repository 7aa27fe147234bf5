// A browser of sample groups by step. It stays on its step unless told to follow, so that one can read.

import { get } from "../page/api.js";
import { button, el, keyedList, select, setEnabled, setText, showText } from "../page/dom.js";
import { counted, whole } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { jobAddress, rememberQuery, wholeNumber } from "../page/route.js";
import { sampleGroup } from "./sample-group.js";

const PAGE = 10;
const FLAGS = {
  "": "All samples",
  failed: "Failed",
  unscored: "Unscored",
  unparsed: "Unparsed",
  truncated: "Truncated",
  filtered: "Filtered",
  no_signal: "No signal",
};
const ORDERS = {
  "": "As sampled",
  "-reward": "Highest reward",
  reward: "Lowest reward",
  "-advantage": "Highest advantage",
  advantage: "Lowest advantage",
  "-tokens": "Longest",
  tokens: "Shortest",
};

// Gives the function that a chart's point is opened with, unless the job is offline and has no samples.
export function samplesAddress(id, totals) {
  if (!totals.truncated_share) return null;
  return (step, isHeldOut) => jobAddress(id, "samples", { step, held_out: isHeldOut || null });
}

export function samplesTab(id, query) {
  let wanted = { step: wholeNumber(query.get("step")), page: wholeNumber(query.get("page")) || 1 };
  let [reply, fetchedFor] = [null, null];

  const filters = () => ({ held_out: kind.value, search: search.value, flag: flag.value, sort: order.value });

  function remember() {
    const { step, page } = wanted;
    const place = follow.checked ? { follow: 1, step: null } : { follow: null, step };
    rememberQuery({ ...place, page: page > 1 ? page : null, ...filters() });
  }
  function go(step, page = 1, isFollowing = false) {
    wanted = { step, page };
    follow.checked = isFollowing;
    showText(detour, "");
    remember();
    refreshNow();
  }
  function turnPage(by) {
    go(wanted.step, wanted.page + by);
    scrollTo(0, 0);
  }
  const filter = () => go(wanted.step, 1, follow.checked);
  const typed = ({ target }) => go(Math.max(0, Math.min(Math.round(target.value), reply.last_step)));

  const field = el("input", { type: "number", min: 0, onchange: typed });
  const slider = el("input", { type: "range", min: 0, "aria-label": "Scrub", oninput: typed });
  const follow = el("input", { type: "checkbox", checked: query.has("follow"), onchange: filter });
  const [back, on] = [button("Previous", () => go(reply.previous_step)), button("Next", () => go(reply.next_step))];
  const kind = select("Rows", { "": "Training", true: "Held-out" }, query.get("held_out"), filter);
  const flag = select("Flag", FLAGS, query.get("flag"), filter);
  const order = select("Order", ORDERS, query.get("sort"), filter);
  const search = el("input", {
    type: "search",
    placeholder: "Search this step",
    "aria-label": "Search",
    maxlength: 200,
    oninput: filter,
  });
  search.value = (query.get("search") ?? "").slice(0, 200);
  const [before, after] = [button("Previous groups", () => turnPage(-1)), button("More groups", () => turnPage(1))];
  const [last, found, count, groups] = [el("span.muted"), el("span.muted"), el("span.muted"), el("div.stack")];
  const [empty, detour] = [el("p.card.empty", "Loading…"), el("p.notice", { hidden: true })];
  const showGroups = keyedList(groups, ({ group, isHeldOut }) => sampleGroup(id, group, isHeldOut));
  const steps = el(
    "div.row.steps",
    { hidden: true },
    el("label", "Step", field),
    last,
    back,
    on,
    slider,
    el("label", follow, "Follow the newest"),
  );
  const pager = el("div.row.end", { hidden: true }, count, before, after);

  function lack() {
    if (reply.last_step === null) return `The job has recorded no ${kind.value ? "held-out " : ""}samples.`;
    return reply.samples ? "No sample of this step matches." : `Step ${reply.step} has no samples.`;
  }

  function draw(offset) {
    showGroups(reply.groups.map((group) => ({ group, isHeldOut: Boolean(kind.value) })));
    showText(empty, reply.groups.length ? "" : lack());
    for (const option of flag.options) {
      if (option.value) setText(option, `${FLAGS[option.value]} (${whole(reply.flagged[option.value] ?? 0)})`);
    }
    const part = reply.matches < reply.samples ? `${whole(reply.matches)} of ` : "";
    const failed = reply.flagged.failed && !part ? `, ${whole(reply.flagged.failed)} failed` : "";
    setText(found, part + counted(reply.samples, "sample") + failed);
    [steps.hidden, pager.hidden] = [reply.last_step === null, reply.total <= PAGE && !offset];
    if (steps.hidden) return;
    slider.max = field.max = reply.last_step;
    slider.value = reply.step;
    if (document.activeElement !== field) field.value = reply.step;
    setText(last, `of ${whole(reply.last_step)}`);
    setText(count, `${offset + 1}–${offset + reply.groups.length} of ${counted(reply.total, "group")}`);
    setEnabled(back, reply.previous_step !== null);
    setEnabled(on, reply.next_step !== null);
    setEnabled(before, offset > 0);
    setEnabled(after, reply.next !== null);
  }

  // Only some steps evaluate, and a point of a long run stands for several.
  function nearestStep({ step, previous_step: previous, next_step: next }) {
    if (previous === null || next === null) return previous ?? next;
    return step - previous <= next - step ? previous : next;
  }

  return {
    node: el(
      "div.stack",
      el("div.row", kind, steps),
      el("div.row", search, flag, order, found),
      detour,
      groups,
      empty,
      pager,
    ),
    async refresh(job) {
      const asked = wanted;
      const offset = (asked.page - 1) * PAGE;
      const request = { step: follow.checked ? null : asked.step, ...filters(), offset, limit: PAGE };
      // The server reads the whole step for each request, so it is asked again only once the job has moved on.
      const purpose = JSON.stringify([request, job.state, job.step]);
      if (purpose === fetchedFor && reply.samples) return;
      const answer = await get([id, "samples"], request);
      if (asked !== wanted || !steps.isConnected) return;
      if (!answer.samples && answer.step !== null && nearestStep(answer) !== null) {
        go(nearestStep(answer));
        return showText(detour, `Step ${whole(answer.step)} has no such samples. These are the nearest.`);
      }
      [reply, fetchedFor] = [answer, purpose];
      if (reply.step !== null && wanted.step !== reply.step) {
        wanted.step = reply.step;
        remember();
      }
      draw(offset);
    },
  };
}
