// Builds elements. A string child is always text, so nothing from a program can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The content security policy refuses the style attribute, but not this.
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return show(element, children);
}

const isShown = (value) => value !== false && value != null;

/** `h("p.quiet", {title: "optional"}, "text", child)`. Children may be nested arrays, or false. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return fill(element, attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces an element's children. */
export function show(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isShown));
  return element;
}

/** Draws the current page again, from fresh data. */
export function reload() {
  dispatchEvent(new Event("reload"));
}

export function go(hash) {
  if (location.hash === hash) reload();
  else location.hash = hash;
}
