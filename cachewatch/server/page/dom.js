// Views describe elements with `h`; `patch` changes only what differs, so focus and selection outlive a redraw.
// A string only ever becomes a text node or an attribute's value.

// Controls, and the marks that reorder text, could make one name look like another.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]/g;

export const visible = (text) => text.replace(UNSEEN, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

class Description {
  constructor(selector, tag, attributes, children) {
    Object.assign(this, { selector, tag, attributes, children });
  }
}

/** `h("a.tile", {href, key, onclick}, ...children)`. Children that are null, false or "" are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  if (attributes?.constructor !== Object) [attributes, children] = [{}, [attributes, children]];
  const names = [...classes, attributes.class].filter(Boolean).join(" ");
  return new Description(selector, tag, { ...attributes, class: names || null }, present(children));
}

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

const drawn = new WeakMap();

/** A child is known by its selector and key, and then by its place among siblings that share both. */
function identify(children) {
  const seen = new Map();
  return children.map((child) => {
    const name = child instanceof Description ? `${child.selector} ${child.attributes.key ?? ""}` : "#text";
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return `${name} ${seen.get(name)}`;
  });
}

export function patch(parent, ...content) {
  const children = present(content);
  const identities = identify(children);
  const wanted = new Set(identities);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const id = drawn.get(node)?.id;
    if (wanted.has(id)) kept.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  children.forEach((child, position) => {
    const id = identities[position];
    const node = update(kept.get(id), child, id);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  });
}

function update(node, child, id) {
  if (!(child instanceof Description)) {
    const text = visible(String(child));
    node ??= document.createTextNode(text);
    if (node.data !== text) node.data = text;
    drawn.set(node, { id });
    return node;
  }
  node ??= document.createElement(child.tag);
  const before = drawn.get(node)?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...child.attributes })) {
    const value = child.attributes[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style") node.style.cssText = value ?? ""; // the policy forbids the attribute
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : visible(String(value)));
  }
  drawn.set(node, { id, attributes: child.attributes });
  patch(node, child.children);
  return node;
}
