// Building and updating elements. Strings only ever become text nodes, so nothing is parsed as HTML.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

// el("a.big", { href }, "text"): a tag with its classes, optional attributes and listeners, and children.
export function el(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  return filled(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, rest);
}

// Replacing equal text would drop the user's selection in it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function showText(node, text) {
  setText(node, text ?? "");
  node.hidden = !text;
}

// Unlike `disabled`, this leaves the keyboard's focus where it is.
export function setEnabled(button, isEnabled) {
  button.setAttribute("aria-disabled", !isEnabled);
}

// A toggle is a button that stays pressed. `action` gets its new state.
export function toggle(label, action, { isPressed = false, ...attributes } = {}) {
  const onclick = () => {
    node.ariaPressed = node.ariaPressed !== "true";
    action(node.ariaPressed === "true");
  };
  const node = el("button", { type: "button", "aria-pressed": String(isPressed), onclick, ...attributes }, label);
  return node;
}

// `choices` holds labels by value. A `value` that is not among them gives way to the first.
export function select(label, choices, value, onchange) {
  const option = ([each, text]) => el("option", { value: each, selected: each === value }, text);
  return el("select", { "aria-label": label, onchange }, Object.entries(choices).map(option));
}

export function button(label, action, classes = "") {
  const onclick = () => node.getAttribute("aria-disabled") !== "true" && action();
  const node = el(`button${classes}`, { type: "button", onclick }, label);
  return node;
}

// Returns a function that makes `parent` show a list of items. An item that was there before keeps its node,
// and with it focus, selection and scroll. `make` gives a node, or `{ node, update }` for an item that changes.
export function keyedList(parent, make, keyOf = JSON.stringify) {
  let known = new Map();
  return (items) => {
    const wanted = new Map();
    for (const item of items) {
      let key = keyOf(item);
      while (wanted.has(key)) key += "+";
      const made = known.get(key) ?? make(item);
      wanted.set(key, made instanceof Node ? { node: made } : made);
      made.update?.(item);
    }
    for (const [key, { node }] of known) if (!wanted.has(key)) node.remove();
    let place = parent.firstChild;
    for (const { node } of wanted.values()) {
      if (node === place) place = place.nextSibling;
      else parent.insertBefore(node, place);
    }
    known = wanted;
  };
}
