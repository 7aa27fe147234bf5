// The few figures that say whether a run is healthy, each over all its steps.

import { el, keyedList } from "../page/dom.js";
import { counted, number, percent, whole } from "../page/format.js";

export const meanOf = (total) => (total ? total.sum / total.steps : null);

// Runs from before `samples` was logged have only the count.
export function failedShare({ failed, samples }) {
  return failed && samples?.steps === failed.steps ? failed.sum / samples.sum : null;
}

function trend(title, total, error, since) {
  if (!total) return null;
  const detail = total.steps > 1 ? `from ${number(total.first, 3)} ${since}` : since;
  return { title, value: number(total.newest, 3), error: error && `± ${number(error.newest, 2)}`, detail };
}

function failures(totals) {
  const { failed, unscored, samples, "eval/failed": heldOut } = totals;
  if (!failed) return null;
  const share = failedShare(totals);
  const count =
    share === null ? counted(failed.sum, "sample") : `${whole(failed.sum)} of ${counted(samples.sum, "sample")}`;
  const others = [heldOut?.sum && `${whole(heldOut.sum)} held-out`, unscored?.sum && `${whole(unscored.sum)} unscored`];
  return {
    title: "Failed",
    value: share === null ? whole(failed.sum) : percent(share),
    detail: [count, ...others].filter(Boolean).join("; "),
    level: failed.sum || heldOut?.sum ? "error" : null,
  };
}

function share(title, total, noun, alarming) {
  if (!total) return null;
  const level = Math.max(meanOf(total), total.newest) > alarming ? "warning" : null;
  return { title, value: percent(meanOf(total)), detail: `of ${noun}; last step ${percent(total.newest)}`, level };
}

function tilesOf(totals) {
  const evaluated = totals["eval/held_out"]?.newest === 0 ? "on training rows" : "at first";
  return [
    trend("Reward", totals.reward_mean, null, "at first") ?? trend("Loss", totals.loss, null, "at first"),
    trend("Held-out reward", totals["eval/reward_mean"], totals["eval/reward_stderr"], evaluated),
    trend("Held-out loss", totals["eval/loss"], null, evaluated),
    failures(totals),
    share("Truncated", totals.truncated_share, "samples", 0.25),
    share("No signal", totals.no_signal_share, "groups", 0.5),
  ].filter(Boolean);
}

export function highlights() {
  const node = el("div.tiles");
  const tile = ({ title, value, error, detail, level }) =>
    el(
      "div",
      { class: `card tile ${level ?? ""}` },
      el("span.muted", title),
      el("div", el("b", value), " ", el("span.muted", error)),
      el("span.muted", detail),
    );
  const showTiles = keyedList(node, tile);
  return { node, show: (totals) => showTiles(tilesOf(totals)) };
}
