// Builds and updates elements. Names come from checkpoints, so strings only ever become text.

export const find = (selector) => document.querySelector(selector);

/** Attributes and children that are false, null or undefined are left out. */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) made.setAttribute(name, value);
  }
  made.append(...nodesOf(children));
  return made;
}

/**
 * Gives `parent` these children by changing the ones that it has, so that the focus, a selection
 * and a screen reader's place survive. They are matched by `data-key`, or else by position.
 */
export function update(parent, ...children) {
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const wanted = nodesOf(children).map((node, index) => patched(old.get(keyOf(node, index)), node));
  const kept = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node takes its focus, so the others move around that one.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patched(old, made) {
  if (old?.nodeName !== made.nodeName) return made;
  if (old.isEqualNode(made)) return old;
  if (old instanceof Text) return Object.assign(old, { data: made.data });
  for (const name of old.getAttributeNames())
    if (!made.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of made.attributes) old.setAttribute(name, value);
  update(old, ...made.childNodes);
  return old;
}

const isGiven = (value) => value !== false && value !== null && value !== undefined;
const keyOf = (node, index) => node.dataset?.key ?? index;
const nodesOf = (children) =>
  children
    .flat(Infinity)
    .filter(isGiven)
    .map((each) => (each instanceof Node ? each : new Text(each)));
