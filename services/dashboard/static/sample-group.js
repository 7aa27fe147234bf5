// One prompt with its completions.

import { conversation, excerpt } from "./conversation.js";
import { el } from "./dom.js";
import { number, visible, whole } from "./format.js";

const mark = (label, level, title) => el("span", { class: `mark ${level}`, title }, label);

function advantageCell(advantage, largest) {
  if (advantage == null) return el("td.number.muted", "–");
  const bar = el("i");
  bar.style.width = `${largest && (50 * Math.abs(advantage)) / largest}%`;
  const text = (advantage > 0 ? "+" : "") + advantage.toFixed(2);
  return el(advantage < 0 ? "td.number.loss" : "td.number.gain", text, el("span.bar", bar));
}

function sampleRow(sample, names, largest) {
  const marks = [
    sample.truncated && mark("truncated", "warning", "It reached a limit on tokens, turns or time."),
    sample.error != null && mark("failed", "error", visible(sample.error)),
    sample.reward == null && mark("unscored", "error", "No reward gave it a number."),
    sample.unparsed && mark("unparsed", "warning", "A built-in reward found no answer in it."),
  ];
  const said = sample.turns?.length ? conversation(sample.turns) : excerpt(sample.completion);
  return el(
    "tr",
    el("td.completion", el("div.row", said, marks)),
    el("td.number", el("b", number(sample.reward, 3))),
    advantageCell(sample.advantage, largest),
    names.map((name) => el("td.number.muted", number(sample.rewards[name], 3))),
    el("td.number.muted", whole(sample.tokens)),
  );
}

export function sampleGroup({ samples }) {
  const [first] = samples;
  const parts = [...new Set(samples.flatMap((sample) => Object.keys(sample.rewards)))];
  const repeatsTotal = parts.length === 1 && samples.every((each) => each.rewards[parts[0]] === each.reward);
  const names = repeatsTotal ? [] : parts;
  const largest = Math.max(...samples.map((sample) => Math.abs(sample.advantage ?? 0)));
  const isFlat = samples.length > 1 && samples.every((sample) => sample.advantage === 0);
  const field = (label, value) => [el("dt", label), el("dd", value)];
  const headings = ["Reward", "Advantage", ...names, "Tokens"].map((name) => el("th.number", name));
  return el(
    "article.card.group",
    el(
      "div.row",
      el("h2", `Row ${first.row}`),
      el("span.muted", `epoch ${first.epoch}`),
      first.filtered && mark("filtered", "warning", "Dynamic sampling left this group out of the step."),
      isFlat && mark("no signal", "info", "All its advantages are zero."),
    ),
    el(
      "dl",
      field("Prompt", conversation(first.prompt)),
      first.answer != null && field("Expected", excerpt(first.answer)),
      Object.entries(first.columns).map(([name, value]) => field(name, excerpt(visible(value)))),
    ),
    el(
      "div.scrolls",
      el(
        "table",
        el("thead", el("tr", el("th", "Completion"), headings)),
        el("tbody", samples.map((sample) => sampleRow(sample, names, largest))),
      ),
    ),
  );
}
