// The health of a job's actors.

import { get } from "../page/api.js";
import { el, setText, showText } from "../page/dom.js";
import { duration } from "../page/format.js";
import { stateBadge } from "../page/status.js";
import { table } from "../page/table.js";

const SILENT_SECONDS = 15; // A controller reports twice a second.

const actorsOf = (groups) => groups.flatMap(({ role, actors }) => actors.map((actor) => ({ role, ...actor })));

export function actorTrouble({ groups, controller_silent_seconds: silent }) {
  const dead = actorsOf(groups).filter((actor) => actor.state === "dead");
  return [
    dead.length && `Dead actors: ${dead.map(({ role, rank }) => `${role} ${rank}`).join(", ")}.`,
    silent > SILENT_SECONDS && `The controller has been silent for ${duration(silent)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function actorRow({ role, rank }) {
  const [badge, node, pid, call] = [stateBadge(), el("td"), el("td.number"), el("td.call")];
  return {
    node: el("tr", el("td", role), el("td.number", rank), el("td", badge.node), node, pid, call),
    update(actor) {
      badge.update(actor);
      setText(node, actor.node ?? "–");
      setText(pid, String(actor.pid ?? "–"));
      const idle = actor.state === "alive" ? "idle" : "–";
      setText(call, actor.call ? `${actor.call}, for ${duration(actor.call_seconds)}` : idle);
    },
  };
}

export function actorsTab(id) {
  const trouble = el("p.notice.error", { hidden: true });
  const headings = ["Role", "#Rank", "State", "Node", "#Process", "Busy with"];
  const empty = "The job holds no resources, so it has no actors.";
  const actors = table(headings, empty, actorRow, ({ role, rank }) => `${role} ${rank}`);
  return {
    node: el("div.stack", trouble, actors.node),
    async refresh() {
      const reply = await get([id, "actors"]);
      showText(trouble, actorTrouble(reply));
      actors.show(actorsOf(reply.groups));
    },
  };
}
