// A job's state and progress.

import { el, setText } from "./dom.js";
import { whole } from "./format.js";

export const FINAL_STATES = ["succeeded", "failed", "cancelled"];
export const ACTIVE_STATES = ["queued", "starting", "running", "paused", "recovering"];

export function stateBadge() {
  const node = el("span.state", { hidden: true });
  return {
    node,
    update({ state }) {
      node.hidden = false;
      node.dataset.state = state;
      setText(node, state);
    },
  };
}

export function progressBar() {
  const [bar, text] = [el("progress", { "aria-label": "Steps done", value: 0 }), el("span")];
  return {
    node: el("span.progress", bar, text),
    update({ state, step, steps }) {
      Object.assign(bar, { max: steps || 1, value: steps ? step : 0 });
      bar.dataset.state = state;
      setText(text, steps ? `${whole(step)} / ${whole(steps)}` : `step ${whole(step)}`);
    },
  };
}
