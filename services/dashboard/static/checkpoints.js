// The checkpoints that a job still has, newest first.

import { get } from "./api.js";
import { el, table } from "./dom.js";
import { bytes, moment, whole } from "./format.js";

function checkpointRow(checkpoint) {
  return el(
    "tr",
    el("td.number", whole(checkpoint.step)),
    el("td.muted.tight", moment(checkpoint.saved_at)),
    el("td.number", bytes(checkpoint.bytes)),
    el("td.text.message", el("code", checkpoint.path)),
  );
}

export function checkpointsTab(id) {
  const list = table(["#Step", "Saved", "#Size", "Folder"], "The job has no checkpoint.", checkpointRow);
  return {
    node: list.node,
    refresh: async () => list.show((await get([id, "checkpoints"])).checkpoints.toReversed()),
  };
}
