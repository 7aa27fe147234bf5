// Numbers, times and foreign text, as people read them.

export function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(2).replace(/\.?0+e\+?/, "e");
  return size >= 10 ** digits ? whole(value) : String(Number(value.toPrecision(digits)));
}

export function whole(value) {
  return Math.round(value).toLocaleString("en-US");
}

export function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function bytes(count) {
  const level = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** level, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][level]}`;
}

export function duration(seconds) {
  const all = Math.max(0, Math.round(seconds));
  if (all < 60) return `${all} s`;
  if (all < 3600) return `${Math.floor(all / 60)} min ${all % 60} s`;
  return `${Math.floor(all / 3600)} h ${Math.floor(all / 60) % 60} min`;
}

export function moment(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

// Control characters would be invisible, and direction overrides would reorder what follows them.
export function visible(value) {
  const text = typeof value === "string" ? value : (JSON.stringify(value) ?? "");
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text
    .replace(/[\0-\x08\x0b-\x1f]/g, (character) => String.fromCharCode(0x2400 + character.charCodeAt(0)))
    .replace(/[\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, escaped);
}
