// The address after "#", which holds all that a link to a view needs.

export function searchOf(query) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  const search = String(new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")));
  return search && `?${search}`;
}

export function currentRoute() {
  const [, path, search] = location.hash.match(/^#?([^?]*)(.*)$/s);
  return { path: path.split("/").filter(Boolean), query: new URLSearchParams(search) };
}

// Records a view's own choices, without a new entry in the history and without rebuilding the view.
export function rememberQuery(query) {
  history.replaceState(null, "", `#/${currentRoute().path.join("/")}${searchOf(query)}`);
}

export function positiveInteger(text) {
  return /^[1-9]\d{0,14}$/.test(text ?? "") ? Number(text) : null;
}
