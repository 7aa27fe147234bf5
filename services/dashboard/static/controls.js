// The buttons that steer a job, and what came of them.

import { post } from "./api.js";
import { button, el, setEnabled, showText } from "./dom.js";
import { refreshNow } from "./poll.js";
import { FINAL_STATES } from "./status.js";

function allowed({ state, pending, origin }) {
  if (FINAL_STATES.includes(state)) return { resume: state !== "succeeded" && origin === "api" };
  if (pending.includes("cancel") || pending.includes("force_cancel")) return { cancel: true }; // It can still be forced.
  const last = pending.findLast((kind) => kind === "pause" || kind === "resume");
  const isPausing = last ? last === "pause" : state === "paused";
  return { pause: !isPausing, resume: isPausing, checkpoint: true, cancel: true };
}

function cancelDialog(cancel) {
  const closing = (action) => () => {
    dialog.close();
    action?.();
  };
  const dialog = el(
    "dialog",
    { "aria-label": "Cancel this job?" },
    el("h2", "Cancel this job?"),
    el("p", "It saves a checkpoint after the step under way, and ends. It can be resumed from there."),
    el("p.muted", "Forcing it ends it at once, and loses the steps since its last checkpoint."),
    el(
      "div.row.end",
      button("Keep the job", closing()),
      button("Force cancel", closing(() => cancel(true)), ".danger"),
      button("Save and cancel", closing(() => cancel(false)), ".primary"),
    ),
  );
  return dialog;
}

export function controls(id) {
  const waiting = el("p.notice.pending", { role: "status", hidden: true });
  const refusal = el("p.notice.error", { role: "alert", hidden: true });
  let state;

  async function send(command, query) {
    showText(refusal, "");
    try {
      update(await post([id, command], query));
    } catch (error) {
      showText(refusal, `Could not ${command}: ${error.message}`);
    }
    refreshNow();
  }

  function update(job) {
    if (job.state !== state) showText(refusal, ""); // It was about the state before.
    state = job.state;
    const can = allowed(job);
    for (const [command, node] of Object.entries(buttons)) setEnabled(node, Boolean(can[command]));
    const kinds = job.pending.map((kind) => kind.replace("_", " ")).join(", ");
    showText(waiting, kinds && `Pending: ${kinds}. The job takes commands at the end of a step.`);
  }

  const dialog = cancelDialog((force) => send("cancel", { force }));
  const buttons = {
    pause: button("Pause", () => send("pause")),
    resume: button("Resume", () => send("resume")),
    checkpoint: button("Checkpoint", () => send("checkpoint")),
    cancel: button("Cancel…", () => dialog.showModal(), ".danger"),
  };
  return { buttons: el("div.row.controls", Object.values(buttons), dialog), notices: [waiting, refusal], update };
}
