// Shows the view that the address names. A view is `{ node, refresh }`, and may have a `close`.

import { compareView } from "./views/compare.js";
import { el } from "./page/dom.js";
import { jobView } from "./views/job.js";
import { jobListView } from "./views/job-list.js";
import { keepFresh } from "./page/poll.js";
import { currentRoute } from "./page/route.js";
import "./page/theme.js";
import { takeTokenFromLink } from "./page/token.js";

const main = document.querySelector("main");
let view = null;

function viewOf({ path: [kind, id], query }) {
  if (!kind) return jobListView(query);
  if (kind === "compare") return compareView(query);
  if (kind === "jobs" && id) return view?.jobId === id ? view : jobView(id);
  const node = el("p.card.empty", "There is no such page. ", el("a", { href: "#/" }, "See the jobs."));
  return { node, refresh: async () => {} };
}

function navigate() {
  takeTokenFromLink();
  const route = currentRoute();
  const before = view;
  view = viewOf(route);
  if (view !== before) {
    before?.close?.();
    document.title = "Paceline";
    main.replaceChildren(view.node);
    if (before) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  view.openTab?.(route.path[2], route.query);
  keepFresh(view.refresh);
}

addEventListener("hashchange", navigate);
navigate();
