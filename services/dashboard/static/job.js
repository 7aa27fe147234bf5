// One job: its status and controls above, and one tab below. A tab is `{ node, refresh }`.

import { actorsTab } from "./actors.js";
import { get } from "./api.js";
import { checkpointsTab } from "./checkpoints.js";
import { controls } from "./controls.js";
import { el, setText, showText } from "./dom.js";
import { eventsTab } from "./events.js";
import { duration, moment } from "./format.js";
import { logsTab } from "./logs.js";
import { overviewTab } from "./overview.js";
import { samplesTab } from "./samples.js";
import { progressBar, stateBadge } from "./status.js";

const TABS = new Map([
  ["charts", overviewTab],
  ["samples", samplesTab],
  ["actors", actorsTab],
  ["events", eventsTab],
  ["checkpoints", checkpointsTab],
  ["logs", logsTab],
]);

function facts({ submitted_at: start, finished_at: end, origin }) {
  return [
    `${origin === "api" ? "submitted" : "found on the cluster"} ${moment(start)}`,
    ...(end ? [`ended after ${duration((new Date(end) - new Date(start)) / 1000)}`] : []),
  ].join(" · ");
}

export function jobView(id) {
  const [name, details, content] = [el("h1"), el("span.muted"), el("div")];
  const failure = el("p.notice.error", { hidden: true });
  const [badge, progress, steering] = [stateBadge(), progressBar(), controls(id)];
  const link = (tab) => el("a", { href: `#/jobs/${id}/${tab}` }, tab[0].toUpperCase() + tab.slice(1));
  const links = new Map([...TABS.keys()].map((tab) => [tab, link(tab)]));
  const node = el(
    "div.stack",
    { hidden: true },
    el(
      "div.row",
      el("div.heading", el("div.row", name, badge.node, progress.node), el("code.muted", id), " · ", details),
      steering.buttons,
    ),
    steering.notices,
    failure,
    el("nav.tabs", { "aria-label": "Parts of the job" }, [...links.values()]),
    content,
  );
  let tab;
  return {
    jobId: id,
    node,
    openTab(wanted, query) {
      const key = TABS.has(wanted) ? wanted : "charts";
      for (const [each, anchor] of links) anchor.ariaCurrent = each === key ? "page" : null;
      tab = TABS.get(key)(id, query);
      content.replaceChildren(tab.node);
    },
    async refresh() {
      const open = tab;
      const job = await get([id]);
      node.hidden = false;
      if (node.isConnected) document.title = `${job.name} · ${job.state} · Paceline`;
      setText(name, job.name);
      setText(details, facts(job));
      showText(failure, job.error);
      for (const part of [badge, progress, steering]) part.update(job);
      await open.refresh(job);
    },
  };
}
