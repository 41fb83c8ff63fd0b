// Whatever a model, a user or the server wrote reaches the page as a text node, or through the Markdown renderer.
export const $ = id => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}
