// The buttons that steer a job, and what came of them.

import { get, post } from "./api.js";
import { button, el, setEnabled, setText, showText } from "./dom.js";
import { whole } from "./format.js";
import { refreshNow } from "./poll.js";
import { FINAL_STATES } from "./status.js";

function allowed({ state, pending, origin }) {
  if (FINAL_STATES.includes(state)) return { resume: state !== "succeeded" && origin === "api" };
  if (pending.includes("cancel") || pending.includes("force_cancel")) return { cancel: true }; // It can still be forced.
  const last = pending.findLast((kind) => kind === "pause" || kind === "resume");
  const isPausing = last ? last === "pause" : state === "paused";
  return { pause: !isPausing, resume: isPausing, checkpoint: true, cancel: true };
}

const wouldDropSteps = (job) => FINAL_STATES.includes(job.state) && job.unsaved_steps > 0;

function goingOn({ saved_step: saved }) {
  return saved ? `goes on after step ${whole(saved)}` : "starts over from step 0";
}

function unsaved({ saved_step: saved, unsaved_steps: count }) {
  return count === 1 ? `step ${whole(saved + 1)}` : `steps ${whole(saved + 1)} to ${whole(saved + count)}`;
}

// A choice is a label, an action and a style. Each closes the dialog.
function dialogOf(title, paragraphs, choices) {
  const choice = ([label, action, style]) => {
    const choose = () => {
      dialog.close();
      action?.();
    };
    return button(label, choose, style);
  };
  const row = el("div.row.end", choices.map(choice));
  const dialog = el("dialog", { "aria-label": title }, el("h2", title), paragraphs, row);
  return dialog;
}

export function controls(id) {
  const waiting = el("p.notice.pending", { role: "status", hidden: true });
  const refusal = el("p.notice.error", { role: "alert", hidden: true });
  const outlook = el("p.notice", { role: "status", hidden: true });
  const [forcing, dropping] = [el("p.muted"), el("p")];
  let state;

  async function attempt(command, action) {
    showText(refusal, "");
    try {
      await action();
    } catch (error) {
      showText(refusal, `Could not ${command}: ${error.message}`);
    }
    refreshNow();
  }

  const send = (command, query) => attempt(command, async () => update(await post([id, command], query)));

  // The page may be seconds old, so the server is asked what a resume would drop now.
  async function resume() {
    const job = await get([id]);
    update(job);
    if (wouldDropSteps(job)) resumeDialog.showModal();
    else update(await post([id, "resume"]));
  }

  function update(job) {
    if (job.state !== state) showText(refusal, ""); // It was about the state before.
    state = job.state;
    const can = allowed(job);
    for (const [command, node] of Object.entries(buttons)) setEnabled(node, Boolean(can[command]));
    const kinds = job.pending.map((kind) => kind.replace("_", " ")).join(", ");
    showText(waiting, kinds && `Pending: ${kinds}. The job takes commands at the end of a step.`);
    const isKnown = job.saved_step !== null;
    const loss = job.unsaved_steps ? `, and drops ${unsaved(job)}` : "";
    const isResumable = FINAL_STATES.includes(state) && can.resume && isKnown;
    showText(outlook, isResumable ? `Resume ${goingOn(job)}${loss}.` : "");
    const lost = job.unsaved_steps ? unsaved(job) : "the steps since its last checkpoint";
    setText(forcing, `Forcing it ends it at once, and loses ${lost}.`);
    setText(dropping, `The job ${goingOn(job)}. It never saved ${lost}, so those charts and samples are erased.`);
  }

  const cancelDialog = dialogOf(
    "Cancel this job?",
    [el("p", "It saves a checkpoint after the step under way, and ends. It can be resumed from there."), forcing],
    [
      ["Keep the job"],
      ["Force cancel", () => send("cancel", { force: true }), ".danger"],
      ["Save and cancel", () => send("cancel", { force: false }), ".primary"],
    ],
  );
  const resumeDialog = dialogOf(
    "Drop the steps that were not saved?",
    [dropping],
    [["Keep them"], ["Drop and resume", () => send("resume"), ".danger"]],
  );
  const buttons = {
    pause: button("Pause", () => send("pause")),
    resume: button("Resume", () => attempt("resume", resume)),
    checkpoint: button("Checkpoint", () => send("checkpoint")),
    cancel: button("Cancel…", () => cancelDialog.showModal(), ".danger"),
  };
  const row = el("div.row.controls", Object.values(buttons), cancelDialog, resumeDialog);
  return { buttons: row, notices: [outlook, waiting, refusal], update };
}
