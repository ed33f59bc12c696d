// Describing a page, and changing only what differs, so that focus, selection and scrolling survive a refresh.
// Strings only ever become text nodes and attribute values, never markup.
"use strict";

const SVG = "http://www.w3.org/2000/svg";
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** h("a.big", {href}, "text", ...). The attributes may be left out; null, false and "" among the children are skipped. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  if (classes.length) attributes.class = [...classes, attributes.class ?? ""].join(" ").trim();
  return { tag, attributes, children: childrenOf(rest) };
}

function childrenOf(list) {
  return list
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child.tag ? child : String(child).replace(UNPRINTABLE, "\ufffd")));
}

function render(parent, ...children) {
  patch(parent, childrenOf(children));
}

function patch(parent, children) {
  let node = parent.firstChild;
  for (const child of children) {
    if (!node || node.localName !== child.tag) {
      const made = create(parent, child);
      node ? node.replaceWith(made) : parent.append(made);
      node = made;
    }
    if (child.tag) {
      setAttributes(node, child.attributes);
      patch(node, child.children);
    } else if (node.data !== child) {
      node.data = child;
    }
    node = node.nextSibling;
  }
  while (node) {
    const surplus = node;
    node = node.nextSibling;
    surplus.remove();
  }
}

function create(parent, child) {
  if (!child.tag) return document.createTextNode("");
  return document.createElementNS(child.tag === "svg" ? SVG : parent.namespaceURI, child.tag);
}

function setAttributes(node, attributes) {
  const before = node.described ?? {};
  for (const name in { ...before, ...attributes }) {
    const value = attributes[name];
    if (value === before[name]) continue;
    if (name === "style") node.style.cssText = value ?? "";
    else if (name === "value" || name.startsWith("on")) node[name] = value ?? "";
    else if (value == null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.described = attributes;
}
