// DOM helpers shared by all scripts. Strings are inserted only as text nodes.

/**
 * Create an element, as in createElement("button.rl-chip", {onclick, title}, "text", child).
 * The default tag is div. Null or false attributes and children are omitted.
 */
function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  if (tag === "button") node.type = "button";
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value);
    else if (value != null && value !== false) node.setAttribute(key, value === true ? "" : value);
  }
  return setChildren(node, ...children);
}

function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function formatCount(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}
