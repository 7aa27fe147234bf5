// Text that users and models wrote. It must neither hide a difference nor disturb what surrounds it.

import { el } from "./dom.js";

const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)/g;
// A run of plain white space, or a run of one character that looks like a space or like nothing.
const UNSEEN = /([ \t\n]+)|([\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])\2*/gu;
const WHITE_SIGNS = { " ": "·", "\t": "→", "\n": "↵" };
const MOST_MARKS = 2000; // of one text, as each is an element

export const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
const codePoint = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;

// For names, messages and logs. Colours go, and so do direction overrides, which would reorder what follows.
export function plain(value) {
  return asText(value ?? "")
    .replace(TERMINAL_CODES, "")
    .replace(/\r\n?/g, "\n")
    .replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => `<${codePoint(character)}>`);
}

// A name on one line. If it is cut short, the pointer shows it whole.
export function clipped(selector, name, attributes = {}) {
  return el(`${selector}.clipped`, { title: plain(name), ...attributes }, plain(name));
}

// The style sheet draws the sign. The characters themselves stay, so that a copy is exact.
function whiteMark(run, kind) {
  const sign = run.length > 8 ? `${WHITE_SIGNS[run[0]]}×${run.length}` : WHITE_SIGNS[run[0]].repeat(run.length);
  if (run[0] === "\n") return [el("span.unseen", { "data-sign": sign, title: kind }), run];
  return el("span.unseen", { "data-sign": sign, title: kind }, run);
}

// White space between words and lines is plain to see. At the end of a line, or of the text, it is not.
function whiteSpace(run, isFirst, isLast) {
  const parts = run.match(/ +|\t+|\n+/g);
  const lastBreak = parts.findLastIndex((part) => part[0] === "\n");
  return parts.map((part, index) => {
    if (isLast || (index < lastBreak && part[0] !== "\n")) return whiteMark(part, "trailing white space");
    return isFirst ? whiteMark(part, "leading white space") : part;
  });
}

// For samples, where any character may decide a reward. It gives strings and elements.
export function exact(text) {
  const parts = [];
  let [done, marks] = [0, 0];
  for (const { 0: run, 1: white, 2: character, index } of text.matchAll(UNSEEN)) {
    const [isFirst, isLast] = [index === 0, index + run.length === text.length];
    if (white && !isFirst && !isLast && !/[ \t]\n/.test(run)) continue;
    if (++marks > MOST_MARKS && !isLast) continue;
    parts.push(text.slice(done, index));
    done = index + run.length;
    if (white) {
      parts.push(whiteSpace(run, isFirst, isLast));
    } else {
      const count = run.length / character.length;
      const sign = codePoint(character) + (count > 1 ? `×${count}` : "");
      parts.push(el("span.unseen.code", { "data-sign": sign, title: "an invisible character" }, run));
    }
  }
  return [...parts, text.slice(done)];
}
