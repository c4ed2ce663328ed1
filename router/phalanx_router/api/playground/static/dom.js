/** Finding and making elements. */

export const $ = id => document.getElementById(id);

/** Strings become text nodes, so nothing that the user or the model writes is ever parsed as HTML. */
export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Text that stays the same is left alone, or a screen reader would announce it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
