// Prompts, completions and episodes, always as text.

import { el } from "../page/dom.js";
import { counted, whole } from "../page/format.js";
import { asText, exact, plain } from "../page/text.js";

// A message with images is a list of parts. Their thumbnails stand beside the prompt.
function contentText(content) {
  if (!Array.isArray(content)) return asText(content ?? "");
  return content.map((part) => asText(part?.text ?? (part?.type ? `[${part.type}]` : part))).join("\n");
}

export function excerpt(content) {
  const text = contentText(content);
  return text ? el("div.text.excerpt", exact(text)) : el("div.muted", "(empty)");
}

function toolCall(call) {
  const { name, arguments: given } = call?.function ?? {};
  return el("div.text.excerpt.tool-call", exact(name ? `${asText(name)}(${asText(given)})` : asText(call)));
}

function turn({ role, content, reasoning_content: reasoning, tool_calls: calls }) {
  const called = Array.isArray(calls) ? calls.map(toolCall) : [];
  const thought = reasoning ? el("div.muted", excerpt(reasoning)) : null;
  const said = content || !called.length ? excerpt(content) : null;
  return el("div.turn", { "data-role": role }, el("span.role", plain(role)), el("div", thought, said, called));
}

export function conversation(turns) {
  return typeof turns === "string" ? excerpt(turns) : el("div.turns", turns.map(turn));
}

function modelCall(call, index) {
  const origin = call.parent == null ? "a new conversation" : `continues call ${call.parent}`;
  const tokens = `${whole(call.prompt_tokens)} + ${counted(call.sampled_tokens, "token")}`;
  const branch =
    call.branch == null ? el("span.mark.warning", "not trained") : el("span.mark", `branch ${call.branch}`);
  return el(
    "li",
    el(
      "div.row",
      el("b", `Call ${index}`),
      branch,
      el("span.muted", `${origin} · ${tokens} · ${plain(call.finish_reason)}`),
    ),
    conversation([...call.messages, call.reply]),
  );
}

// The turns are those of the last call's conversation. Only the calls show the other branches and the retries.
export function episode({ turns, calls, branches = 1, completion }) {
  const last = turns?.length ? conversation(turns) : excerpt(completion);
  if (!calls?.length) return last;
  const untrained = calls.filter((call) => call.branch == null).length;
  const summary = [
    counted(calls.length, "call"),
    branches === 1 ? "1 branch" : `${branches} branches`,
    untrained && `${untrained} not trained`,
  ];
  const list = el("ol.calls");
  const ontoggle = () => list.firstChild || list.append(...calls.map(modelCall));
  return el("div", last, el("details.episode", { ontoggle }, el("summary", summary.filter(Boolean).join(" · ")), list));
}
