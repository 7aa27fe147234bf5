// A job's settings. At first, only those that are not the defaults.

import { get, Refusal } from "../page/api.js";
import { el, setText } from "../page/dom.js";
import { counted } from "../page/format.js";
import { rememberQuery } from "../page/route.js";
import { table } from "../page/table.js";
import { plain } from "../page/text.js";

// A run whose job file is lost or damaged still has its charts and checkpoints, so this gives null for it.
export async function settingsOf(id) {
  try {
    return (await get([id, "settings"])).values;
  } catch (error) {
    if (error instanceof Refusal) return null;
    throw error;
  }
}

// A learning rate reads as 3e-6, and not as 0.000003.
export function settingText(value) {
  const isTiny = typeof value === "number" && value !== 0 && Math.abs(value) < 1e-2;
  return isTiny ? value.toExponential() : plain(value ?? "null");
}

function settingRow({ key, value, isChanged }) {
  return el(
    isChanged ? "tr" : "tr.muted",
    el("td.key", el("code", plain(key))),
    el("td.text", el("code", settingText(value))),
  );
}

export function settingsTab(id, query) {
  let settings = [];

  function draw() {
    const wanted = find.value.toLowerCase();
    const matches = ({ key, value }) => `${key} ${settingText(value)}`.toLowerCase().includes(wanted);
    const shown = settings.filter((each) => (wanted ? matches(each) : all.checked || each.isChanged));
    list.show(shown);
    setText(count, `${shown.length} of ${counted(settings.length, "key")}`);
  }

  function oninput() {
    rememberQuery({ find: find.value, all: all.checked ? 1 : null });
    draw();
  }

  const find = el("input", {
    type: "search",
    placeholder: "Find a key or value",
    "aria-label": "Key",
    value: query.get("find"),
    oninput,
  });
  const all = el("input", { type: "checkbox", checked: query.has("all"), oninput });
  const [count, list] = [el("span.muted"), table(["Key", "Value"], "No setting matches.", settingRow)];
  return {
    node: el("div.stack.settings", el("div.row", find, el("label", all, "Show defaults too"), count), list.node),
    async refresh() {
      const { values, changed } = await get([id, "settings"]);
      const isChanged = (key) => changed.includes(key) || key === "algorithm.name";
      settings = Object.entries(values).map(([key, value]) => ({ key, value, isChanged: isChanged(key) }));
      draw();
    },
  };
}
