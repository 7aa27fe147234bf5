// The buttons that steer a job, and what came of them.

import { get, post, Unreachable } from "../page/api.js";
import { ask } from "../page/dialog.js";
import { button, el, setEnabled, showText } from "../page/dom.js";
import { whole } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { FINAL_STATES } from "../page/status.js";
import { plain } from "../page/text.js";

const READING_MS = 3000;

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

export function controls(id) {
  const waiting = el("p.notice.pending", { role: "status", hidden: true });
  const refusal = el("p.notice.error", { role: "alert", hidden: true });
  const outlook = el("p.notice", { role: "status", hidden: true });
  let [job, refusalEnds] = [null, Infinity];

  async function attempt(command, action) {
    showText(refusal, "");
    try {
      await action();
    } catch (error) {
      showText(refusal, `Could not ${command}: ${plain(error.message)}`);
      // That the server is gone stops being true with its next answer. The text stays long enough to be read.
      refusalEnds = error instanceof Unreachable ? Date.now() + READING_MS : Infinity;
    }
    refreshNow();
  }

  const send = (command, query) => attempt(command, async () => update(await post([id, command], query)));

  // The page may be seconds old, so the server is asked what a resume would drop now.
  async function resume() {
    update(await get([id]));
    const dropping =
      wouldDropSteps(job) &&
      el("p", `The job ${goingOn(job)}. It never saved ${unsaved(job)}, so those charts and samples are erased.`);
    if (job.was_refused && job.saved_step) askToApplyChanges(dropping);
    else if (dropping)
      ask("Drop the steps that were not saved?", dropping, [
        ["Keep them"],
        ["Drop and resume", () => send("resume"), ".danger"],
      ]);
    else update(await post([id, "resume"]));
  }

  function askToApplyChanges(dropping) {
    const advice = `If you have undone the cause, try again. Applying the changes trains on with them after step ${whole(job.saved_step)}.`;
    ask(
      "The last resume was refused",
      [el("p.notice", plain(job.error)), el("p", advice), dropping],
      [
        ["Close"],
        ["Try again", () => send("resume")],
        ["Apply changes and resume", () => send("resume", { apply_changes: true }), ".primary"],
      ],
    );
  }

  function askToCancel() {
    const lost = job.unsaved_steps ? unsaved(job) : "the steps since its last checkpoint";
    ask(
      "Cancel this job?",
      [
        el("p", "It saves a checkpoint after the step under way, and ends. It can be resumed from there."),
        el("p.muted", `Forcing it ends it at once, and loses ${lost}.`),
      ],
      [
        ["Keep the job"],
        ["Force cancel", () => send("cancel", { force: true }), ".danger"],
        ["Save and cancel", () => send("cancel", { force: false }), ".primary"],
      ],
    );
  }

  function update(now) {
    if (now.state !== job?.state || Date.now() > refusalEnds) showText(refusal, "");
    job = now;
    const can = allowed(job);
    for (const [command, node] of Object.entries(buttons)) setEnabled(node, Boolean(can[command]));
    const kinds = job.pending.map((kind) => kind.replace("_", " ")).join(", ");
    showText(waiting, kinds && `Pending: ${kinds}. The job takes commands at the end of a step.`);
    const loss = job.unsaved_steps ? `, and drops ${unsaved(job)}` : "";
    const isResumable = FINAL_STATES.includes(job.state) && can.resume && job.saved_step !== null;
    showText(outlook, isResumable ? `Resume ${goingOn(job)}${loss}.` : "");
  }

  const buttons = {
    pause: button("Pause", () => send("pause")),
    resume: button("Resume", () => attempt("resume", resume)),
    checkpoint: button("Checkpoint", () => send("checkpoint")),
    cancel: button("Cancel…", askToCancel, ".danger"),
  };
  return { buttons: el("div.row.controls", Object.values(buttons)), notices: [outlook, waiting, refusal], update };
}
