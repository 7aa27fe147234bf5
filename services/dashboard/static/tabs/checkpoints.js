// The checkpoints that a job still has, newest first. Each can be exported, or forked into a new job.

import { get, post } from "../page/api.js";
import { ask } from "../page/dialog.js";
import { button, el, keyedList } from "../page/dom.js";
import { bytes, moment, whole } from "../page/format.js";
import { refreshNow } from "../page/poll.js";
import { jobAddress } from "../page/route.js";
import { table } from "../page/table.js";
import { clipped, plain } from "../page/text.js";
import { settingsOf } from "./settings.js";

function askToFork(id, step) {
  const overrides = el("textarea", { rows: 4, placeholder: "name=lower-lr\noptimizer.lr=1e-6", spellcheck: "false" });
  async function fork() {
    const lines = overrides.value
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
    const job = await post([id, "fork"], {}, { step, overrides: lines });
    location.hash = jobAddress(job.id);
  }
  const about =
    "A new job goes on from this checkpoint, with its optimizer and its place in the data. This job stays as it is.";
  const content = [el("p", about), el("label.above", "Settings to change, one key=value a line", overrides)];
  ask(`Fork from step ${whole(step)}`, content, [["Close"], ["Start the fork", fork, ".primary"]]);
}

function exportNotice({ id, step, kind, isReady, error }) {
  const subject = `The ${kind} of step ${whole(step)}`;
  if (error) return el("p.notice.error", { role: "alert" }, `${subject} was not exported: ${plain(error)}`);
  if (!isReady) return el("p.notice.pending", { role: "status" }, `${subject} is being exported…`);
  const command = `paceline export ${id} --step ${step} --out FOLDER${kind === "adapter" ? " --adapter" : ""}`;
  return el(
    "p.notice",
    { role: "status", "data-state": "succeeded" },
    `${subject} is exported. Fetch it with `,
    el("code", command),
  );
}

export function checkpointsTab(id) {
  const exports = new Map();
  const notices = el("div.stack");
  const showNotices = keyedList(notices, exportNotice);
  let kinds = null;

  function startExport(step, kind) {
    exports.set(`${step} ${kind}`, { id, step, kind });
    showNotices([...exports.values()]);
    refreshNow();
  }

  // The first request starts an export, and each later one asks how far it is.
  async function follow(each) {
    try {
      each.isReady = (await post([id, "exports", each.kind], { step: each.step })).is_ready;
    } catch (error) {
      each.error = error.message;
    }
  }

  function checkpointRow({ step, saved_at: savedAt, bytes: size, path, is_best: isBest }) {
    const actions = kinds.map((kind) => button(`Export ${kind}`, () => startExport(step, kind)));
    return el(
      "tr",
      el("td.number", whole(step)),
      el("td.muted.tight", moment(savedAt), " ", isBest && el("span.mark", { "data-state": "succeeded" }, "best")),
      el("td.number", bytes(size)),
      el("td.path", clipped("code", path)),
      el(
        "td.actions",
        actions,
        button("Fork…", () => askToFork(id, step)),
      ),
    );
  }

  const list = table(["#Step", "Saved", "#Size", "Folder", ""], "The job has no checkpoint.", checkpointRow);
  return {
    node: el("div.stack.checkpoints", notices, list.node),
    async refresh() {
      kinds ??= "lora.rank" in ((await settingsOf(id)) ?? {}) ? ["model", "adapter"] : ["model"];
      list.show((await get([id, "checkpoints"])).checkpoints.toReversed());
      await Promise.all([...exports.values()].filter((each) => !each.isReady && !each.error).map(follow));
      showNotices([...exports.values()]);
    },
  };
}
