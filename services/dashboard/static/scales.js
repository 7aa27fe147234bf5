// Axes with round ticks.

import { whole } from "./format.js";

function roundSpacing(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => power * factor * 1.15 >= span / count);
}

function multiples(first, last, spacing) {
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * spacing + 0);
}

// It reaches out to the ticks around the values. A constant gets room on both sides; zero, only above.
export function valueAxis(low, high, count) {
  if (high - low <= Math.max(Math.abs(high) * 1e-9, 1e-30)) {
    const room = Math.abs(high) > 1e-30 ? Math.abs(high) / 10 : 0;
    [low, high] = room ? [low - room, high + room] : [0, 1];
  }
  const spacing = roundSpacing(high - low, count);
  const ticks = multiples(Math.floor(low / spacing + 1e-9), Math.ceil(high / spacing - 1e-9), spacing);
  const largest = Math.max(-ticks[0], ticks.at(-1));
  const place = Math.floor(Math.log10(spacing) + 1e-9);
  const label = (value) => {
    if (value === 0) return "0";
    if (largest >= 1e-3 && largest < 1e6) return place < 0 ? value.toFixed(-place) : whole(value);
    const digits = Math.floor(Math.log10(largest) + 1e-9) - place;
    return value.toExponential(Math.max(0, digits)).replace("e+", "e");
  };
  return { low: ticks[0], high: ticks.at(-1), ticks, label };
}

// It ends at the steps themselves, so that a growing run always fills the width.
export function stepAxis(low, high, count) {
  if (low === high) return { low: low - 1, high: high + 1, ticks: [low], label: whole };
  const spacing = Math.max(1, roundSpacing(high - low, count));
  const ticks = multiples(Math.ceil(low / spacing), Math.floor(high / spacing), spacing);
  const label = (step) => (spacing >= 1000 && step ? `${whole(step / 1000)}k` : whole(step));
  return { low, high, ticks, label };
}

export function projection({ low, high }, from, to) {
  return (value) => from + ((value - low) / (high - low)) * (to - from);
}
