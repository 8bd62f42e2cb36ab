const PARTS = ["data_wait", "transfer", "forward", "backward", "optimizer", "callbacks", "logging", "checkpoint", "other"];

/** The only way in which anything enters the page: strings become text nodes, never markup. */
function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  const { style, ...rest } = properties ?? {};
  Object.assign(node, rest);
  Object.assign(node.style, style);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

const label = (part) => part.replace("_", " ");
const colour = (part) => `var(--${PARTS.includes(part) ? part : "other"})`;
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const share = (value, whole) => `${(100 * value) / whole}%`;

function duration(ms) {
  if (ms === null || ms === undefined) return "unknown";
  if (ms >= 2000) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms.toFixed(ms >= 100 ? 0 : ms >= 1 ? 1 : 2)} ms`;
}

const key = (background, text) => h("span", null, h("i", { style: { background } }), text);
