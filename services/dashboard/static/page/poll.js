// Keeps the open view fresh, and says when that fails.

import { Refusal, Unreachable } from "./api.js";
import { showText } from "./dom.js";
import { plain } from "./text.js";

const INTERVAL_MS = 2000;
const trouble = document.getElementById("trouble");
let current = null;

function report(error) {
  document.body.classList.toggle("stale", error instanceof Unreachable);
  if (error instanceof Unreachable) {
    showText(trouble, "The server is unreachable. What you see may be out of date. Trying again…");
  } else if (error instanceof Refusal) {
    showText(trouble, `The server says: ${plain(error.message)}`);
  } else {
    showText(trouble, error && `The dashboard failed: ${error.message}`);
    if (error) console.error(error);
  }
}

// One refresh at a time, so that an old reply never overwrites a newer one.
export async function refreshNow() {
  const poll = current;
  poll.isWanted = true;
  if (poll.isBusy) return;
  clearTimeout(poll.timer);
  poll.isBusy = true;
  while (poll.isWanted && poll === current) {
    poll.isWanted = false;
    const error = await poll.refresh().then(
      () => null,
      (error) => error,
    );
    if (poll === current) report(error);
  }
  poll.isBusy = false;
  poll.timer = setTimeout(() => poll === current && !document.hidden && refreshNow(), INTERVAL_MS);
}

export function keepFresh(refresh) {
  current = { refresh };
  refreshNow();
}

document.addEventListener("visibilitychange", () => document.hidden || refreshNow());
