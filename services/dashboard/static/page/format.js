// Numbers and times, as people read them.

export function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return value.toExponential(2).replace(/\.?0+e\+?/, "e");
  return size >= 10 ** digits ? whole(value) : String(Number(value.toPrecision(digits)));
}

export function whole(value) {
  return Math.round(value).toLocaleString("en-US");
}

// A share that is not zero never reads as zero.
export function percent(share) {
  if (share == null) return "–";
  return share > 0 && share < 0.001 ? "<0.1%" : `${Number((100 * share).toFixed(1))}%`;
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

export function runTime({ run_seconds: ended, running_since: since }) {
  const seconds = ended + (since ? (Date.now() - new Date(since)) / 1000 : 0);
  return seconds ? duration(seconds) : null;
}

export function moment(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}
