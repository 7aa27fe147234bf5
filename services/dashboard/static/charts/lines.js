// From a series to the numbers that are drawn. A point is [step, mean, least, greatest].

// Past these, uPlot finds no ticks for a log scale.
const isLoggable = (value) => value > 1e-20 && value < 1e20;

// An exponential moving average, corrected for its start as in TensorBoard and Weights & Biases.
function smoothed(values, weight) {
  let [sum, mass] = [0, 0];
  return values.map((value) => {
    sum = weight * sum + value;
    mass = weight * mass + 1;
    return sum / mass;
  });
}

// Each row has the step's `value`, the `shown` height of the line, and the `low` and `high` of its band.
function rowsOf({ points, errors }, smoothing) {
  const shown = smoothed(
    points.map(([, mean]) => mean),
    smoothing,
  );
  return points.map(([step, value, least, greatest], index) => {
    const error = errors[index] ?? null;
    const [low, high] = error === null ? [least, greatest] : [value - error, value + error];
    return { step, value, error, low, high, shown: shown[index] };
  });
}

// A layer's band reaches from the layers below it to its own line.
function stacked(lines) {
  const reached = new Map();
  const raised = (row) => {
    const low = reached.get(row.step) ?? 0;
    reached.set(row.step, low + row.shown);
    return { ...row, low, high: low + row.shown, shown: low + row.shown };
  };
  return lines.map((line) => ({ ...line, rows: line.rows.map(raised) }));
}

export function linesOf(series, { isStacked, smoothing }) {
  const lines = series.map((each) => ({ ...each, rows: rowsOf(each, smoothing) }));
  return isStacked ? stacked(lines) : lines;
}

// Gives uPlot's table for one line: the steps, and a column for each of `fields`. Null is a gap.
export function columnsOf({ rows, gaps }, fields, isLog) {
  const all = [...rows, ...gaps.map((step) => ({ step }))].sort((a, b) => a.step - b.step);
  const cell = (value) => (value === undefined || (isLog && !isLoggable(value)) ? null : value);
  return [all.map((row) => row.step), ...fields.map((field) => all.map((row) => cell(row[field])))];
}
