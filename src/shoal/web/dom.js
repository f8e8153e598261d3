// Builds the page. Strings only ever become text nodes and attribute values, never markup.

export const $ = (selector) => document.querySelector(selector);

const SVG = new Set(["svg", "polyline", "polygon"]);

/** `name` is a tag with any classes, as in "p.quiet". */
export function make(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style") Object.assign(node.style, value);
    else if (key.startsWith("on")) node.addEventListener(key.slice(2), showingErrors(value));
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(key, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Replaces the children that differ, and restores the focus by each control's `data-key`. */
export function show(parent, ...children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  wanted.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > wanted.length) parent.lastElementChild.remove();
  if (key) [...parent.querySelectorAll("[data-key]")].find((node) => node.dataset.key === key)?.focus();
}

export function setOptions(select, names) {
  const chosen = select.value;
  show(select, names.map((name) => make("option", { value: name }, name)));
  if (names.includes(chosen)) select.value = chosen;
}

export function notify(message) {
  $("#notice span").textContent = message;
  $("#notice").hidden = !message;
}

/** Wraps an event handler so that its errors are shown to the user. */
export const showingErrors = (handler) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  try {
    await handler(event);
  } catch (error) {
    notify(error.message);
  }
};

export const on = (selector, type, handler) => $(selector).addEventListener(type, showingErrors(handler));

export const number = (value) => Math.round(value).toLocaleString("en");

export const bytes = (size) => (size >= 1e9 ? `${(size / 1e9).toFixed(1)} GB` : `${number(size / 1e6)} MB`);

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const progress = (label, done, total) => make("progress", { "aria-label": label, value: done, max: total || 1 });

/** A segment of a track, between two fractions of its length. */
export const segment = (kind, from, to) =>
  make(`i.${kind}`, { style: { left: `${(from * 100).toFixed(2)}%`, width: `${((to - from) * 100).toFixed(2)}%` } });
