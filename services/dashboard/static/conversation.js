// Prompts, completions and episodes, always as text.

import { el } from "./dom.js";
import { visible } from "./format.js";

// A message with images is a list of parts. Their files are not served, so only their kind is shown.
function contentText(content) {
  if (!Array.isArray(content)) return content ?? "";
  return content.map((part) => visible(part?.text ?? (part?.type ? `[${part.type}]` : part))).join("\n");
}

export function excerpt(content) {
  const text = visible(contentText(content));
  return text.trim() ? el("div.text.excerpt", text) : el("div.muted", text ? "(only white space)" : "(empty)");
}

function toolCall(call) {
  const { name, arguments: given } = call?.function ?? {};
  return el("div.text.excerpt.tool-call", name ? `${visible(name)}(${visible(given)})` : visible(call));
}

function turn({ role, content, tool_calls: calls }) {
  const called = Array.isArray(calls) ? calls.map(toolCall) : [];
  const said = (content || !called.length) && excerpt(content);
  return el("div.turn", { "data-role": role }, el("span.role", visible(role)), el("div", said || null, called));
}

export function conversation(turns) {
  return typeof turns === "string" ? excerpt(turns) : el("div.turns", turns.map(turn));
}
