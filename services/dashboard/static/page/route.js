// The address after "#", which holds all that a link to a view needs.

export function searchOf(query) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  const search = String(new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")));
  return search && `?${search}`;
}

export const jobAddress = (id, tab = "charts", query = {}) => `#/jobs/${id}/${tab}${searchOf(query)}`;

export function currentRoute() {
  const [, path, search] = location.hash.match(/^#?([^?]*)(.*)$/s);
  return { path: path.split("/").filter(Boolean), query: new URLSearchParams(search) };
}

// Records some of a view's choices, without a new entry in the history and without rebuilding the view.
export function rememberQuery(changes) {
  const { path, query } = currentRoute();
  const others = Object.fromEntries([...query.keys()].map((key) => [key, query.getAll(key)]));
  history.replaceState(null, "", `#/${path.join("/")}${searchOf({ ...others, ...changes })}`);
}

export function wholeNumber(text) {
  return /^\d{1,15}$/.test(text ?? "") ? Number(text) : null;
}
