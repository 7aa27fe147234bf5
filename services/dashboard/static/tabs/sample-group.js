// One prompt with its completions.

import { getBlob } from "../page/api.js";
import { el } from "../page/dom.js";
import { number, whole } from "../page/format.js";
import { asText, clipped, plain } from "../page/text.js";
import { conversation, episode, excerpt } from "./conversation.js";

const mark = (label, level, title) => el("span", { class: `mark ${level}`, title }, label);

// An image element cannot send the token, so the page fetches its content.
function picture(id, name, index) {
  const node = el("img", { alt: `Picture ${index + 1} of the prompt` });
  const reader = Object.assign(new FileReader(), { onload: () => (node.src = reader.result) });
  getBlob([id, "pictures", name]).then(
    (blob) => reader.readAsDataURL(blob),
    (error) => node.replaceWith(el("span.muted", `No picture: ${error.message}`)),
  );
  return node;
}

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
    sample.error != null && mark("failed", "error", "Its reward, environment or agent failed."),
    sample.reward == null && names.length > 0 && mark("unscored", "error", "No reward gave it a number."),
    sample.unparsed && mark("unparsed", "warning", "A built-in reward found no answer in it."),
  ];
  const error = sample.error == null ? null : el("div.text.sample-error", plain(sample.error));
  return el(
    "tr",
    el("td.completion", el("div.said", episode(sample), el("span.row", marks)), error),
    el("td.number", el("b", number(sample.reward))),
    largest === null ? null : advantageCell(sample.advantage, largest),
    names.map((name) => el("td.number.muted", number(sample.rewards[name]))),
    el("td.number.muted", whole(sample.tokens)),
  );
}

export function sampleGroup(id, { samples, size, no_signal: isFlat }, isHeldOut) {
  const [first] = samples;
  const parts = [...new Set(samples.flatMap((sample) => Object.keys(sample.rewards)))];
  const repeatsTotal =
    parts.length === 1 && samples.every((each) => each.reward != null && each.rewards[parts[0]] === each.reward);
  const names = repeatsTotal ? [] : parts;
  const largest = isHeldOut ? null : Math.max(...samples.map((sample) => Math.abs(sample.advantage ?? 0)));
  const field = (label, value) => [el("dt", plain(label)), el("dd", value)];
  const headings = ["Reward", ...(isHeldOut ? [] : ["Advantage"]), ...names, "Tokens"];
  const fields = el(
    "dl",
    field("Prompt", conversation(first.prompt)),
    first.answer != null && field("Expected", excerpt(first.answer)),
    Object.entries(first.columns).map(([name, value]) => field(name, excerpt(asText(value)))),
  );
  return el(
    "article.card.group",
    el(
      "div.row",
      el("h2", `Row ${first.row}`),
      isHeldOut ? null : el("span.muted", `epoch ${first.epoch}`),
      first.slice == null ? null : clipped("span.mark", first.slice),
      samples.length < size && el("span.muted", `${samples.length} of its ${size} samples`),
      first.filtered && mark("filtered", "warning", "Dynamic sampling left this group out of the step."),
      isFlat && !isHeldOut && mark("no signal", "info", "All its rewards are equal."),
    ),
    el(
      "div.prompt",
      fields,
      el(
        "div.pictures",
        first.pictures.map((name, index) => picture(id, name, index)),
      ),
    ),
    el(
      "div.scrolls",
      el(
        "table",
        el(
          "thead",
          el(
            "tr",
            el("th", "Completion"),
            headings.map((name) => el("th.number", clipped("div", name))),
          ),
        ),
        el(
          "tbody",
          samples.map((sample) => sampleRow(sample, names, largest)),
        ),
      ),
    ),
  );
}
