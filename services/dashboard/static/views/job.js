// One job: its status and controls above, and one tab below. A tab is `{ node, refresh }`, and may have a `close`.

import { get } from "../page/api.js";
import { el, setText, showText } from "../page/dom.js";
import { moment, runTime, whole } from "../page/format.js";
import { jobAddress } from "../page/route.js";
import { progressBar, stateBadge } from "../page/status.js";
import { plain } from "../page/text.js";
import { actorsTab } from "../tabs/actors.js";
import { checkpointsTab } from "../tabs/checkpoints.js";
import { eventsTab } from "../tabs/events.js";
import { logsTab } from "../tabs/logs.js";
import { overviewTab } from "../tabs/overview.js";
import { samplesTab } from "../tabs/samples.js";
import { settingsTab } from "../tabs/settings.js";
import { controls } from "./controls.js";

const TABS = new Map([
  ["charts", overviewTab],
  ["samples", samplesTab],
  ["settings", settingsTab],
  ["actors", actorsTab],
  ["events", eventsTab],
  ["checkpoints", checkpointsTab],
  ["logs", logsTab],
]);

function facts(job) {
  const parts = [`${job.origin === "api" ? "submitted" : "found on the cluster"} ${moment(job.submitted_at)}`];
  if (runTime(job)) parts.push(`${job.running_since ? "has run" : "ran"} for ${runTime(job)}`);
  return parts.join(" · ");
}

function parentage({ id, name, step }) {
  return [" · forked from ", el("a", { href: jobAddress(id) }, plain(name)), ` at step ${whole(step)}`];
}

export function jobView(id) {
  const [name, details, parent, content] = [el("h1.clipped"), el("span"), el("span"), el("div")];
  const failure = el("p.notice.error", { hidden: true });
  const [badge, progress, steering] = [stateBadge(), progressBar(), controls(id)];
  const link = (tab) => el("a", { href: jobAddress(id, tab) }, tab[0].toUpperCase() + tab.slice(1));
  const links = new Map([...TABS.keys()].map((tab) => [tab, link(tab)]));
  const node = el(
    "div.stack",
    { hidden: true },
    el(
      "div.row",
      el("div.heading", el("div.row", name, badge.node, progress.node), el("code.muted", id), " · ", details, parent),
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
    close: () => tab.close?.(),
    openTab(wanted, query) {
      const key = TABS.has(wanted) ? wanted : "charts";
      for (const [each, anchor] of links) anchor.ariaCurrent = each === key ? "page" : null;
      tab?.close?.();
      tab = TABS.get(key)(id, query);
      content.replaceChildren(tab.node);
    },
    async refresh() {
      const open = tab;
      const job = await get([id]);
      node.hidden = false;
      if (node.isConnected) document.title = `${plain(job.name)} · ${job.state} · Paceline`;
      setText(name, (name.title = plain(job.name)));
      if (job.parent && !parent.firstChild) parent.append(...parentage(job.parent));
      setText(details, facts(job));
      showText(failure, plain(job.error));
      for (const part of [badge, progress, steering]) part.update(job);
      await open.refresh(job);
    },
  };
}
