// A browser of sample groups by step. It stays on its step unless told to follow, so that one can read.

import { get } from "./api.js";
import { button, el, keyedList, setEnabled, setText, showText } from "./dom.js";
import { counted, whole } from "./format.js";
import { refreshNow } from "./poll.js";
import { positiveInteger, rememberQuery } from "./route.js";
import { sampleGroup } from "./sample-group.js";

const PAGE = 10;

export function samplesTab(id, query) {
  let wanted = { step: positiveInteger(query.get("step")), page: positiveInteger(query.get("page")) ?? 1 };
  let lastStep = null;

  function remember() {
    const { step, page } = wanted;
    rememberQuery({ ...(follow.checked ? { follow: 1 } : { step }), page: page > 1 ? page : null });
  }
  function go(step, page = 1, isFollowing = false) {
    wanted = { step: Math.max(1, Math.min(Math.round(step) || 1, lastStep ?? 1)), page };
    follow.checked = isFollowing;
    slider.value = field.value = wanted.step;
    remember();
    refreshNow();
  }
  function turnPage(by) {
    go(wanted.step, wanted.page + by);
    scrollTo(0, 0);
  }

  const field = el("input", { type: "number", min: 1, onchange: () => go(Number(field.value)) });
  const slider = el("input", { type: "range", min: 1, "aria-label": "Scrub", oninput: () => go(slider.value) });
  const follow = el("input", { type: "checkbox", checked: query.has("follow") });
  follow.addEventListener("change", () => go(follow.checked ? lastStep : wanted.step, 1, follow.checked));
  const [back, on] = [button("Previous", () => go(wanted.step - 1)), button("Next", () => go(wanted.step + 1))];
  const [before, after] = [button("Previous groups", () => turnPage(-1)), button("More groups", () => turnPage(1))];
  const [last, count, groups] = [el("span.muted"), el("span.muted"), el("div.stack")];
  const empty = el("p.card.empty", "Loading…");
  const showGroups = keyedList(groups, sampleGroup);
  const steps = [el("label", "Step", field), last, back, on, slider, el("label", follow, "Follow the newest")];
  const bar = el("div.row", { hidden: true }, steps);
  const pager = el("div.row.end", { hidden: true }, count, before, after);

  return {
    node: el("div.stack", bar, groups, empty, pager),
    async refresh() {
      const asked = wanted;
      const offset = (asked.page - 1) * PAGE;
      const reply = await get([id, "samples"], { step: follow.checked ? null : asked.step, offset, limit: PAGE });
      if (asked !== wanted || !bar.isConnected) return;
      lastStep = reply.last_step;
      showGroups(reply.groups);
      const lack = lastStep === null ? "The job has recorded no samples." : `Step ${reply.step} has no samples here.`;
      showText(empty, reply.groups.length ? "" : lack);
      bar.hidden = lastStep === null;
      pager.hidden = !reply.total;
      if (lastStep === null) return;
      if (wanted.step !== reply.step) {
        wanted.step = reply.step;
        remember();
      }
      slider.max = field.max = lastStep;
      slider.value = reply.step;
      if (document.activeElement !== field) field.value = reply.step;
      setText(last, `of ${whole(lastStep)}`);
      const range = reply.total > PAGE && reply.groups.length ? `${offset + 1}–${offset + reply.groups.length} of ` : "";
      setText(count, range + counted(reply.total, "group"));
      before.hidden = after.hidden = !offset && reply.next === null;
      setEnabled(back, reply.step > 1);
      setEnabled(on, reply.step < lastStep);
      setEnabled(before, offset > 0);
      setEnabled(after, reply.next !== null);
    },
  };
}
