// A question that the user must answer before anything happens.

import { button, el } from "./dom.js";

// A choice is a label, an action and a style. It closes the dialog, unless its action fails: then the
// dialog shows why.
export function ask(title, content, choices) {
  const failure = el("p.notice.error", { role: "alert", hidden: true });
  function choice([label, action, style]) {
    async function choose() {
      row.inert = true;
      try {
        await action?.();
        dialog.close();
      } catch (error) {
        Object.assign(failure, { textContent: error.message, hidden: false });
        row.inert = false;
      }
    }
    return button(label, choose, style);
  }
  const row = el("div.row.end", choices.map(choice));
  const onclose = () => dialog.remove();
  const dialog = el("dialog", { "aria-label": title, onclose }, el("h2", title), content, failure, row);
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
