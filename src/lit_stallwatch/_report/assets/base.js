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
  if (ms > 0 && ms < 0.005) return "<0.01 ms";
  if (ms >= 2000) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms.toFixed(ms >= 100 ? 0 : ms >= 1 ? 1 : 2)} ms`;
}

function percent(part) {
  if (part > 0 && part < 0.0005) return "<0.1%";
  return `${(100 * part).toFixed(Math.abs(part) >= 0.0995 || !part ? 0 : 1)}%`;
}

const key = (background, text) => h("span", null, h("i", { style: { background } }), text);
const counted = (count, thing) => `${count.toLocaleString("en")} ${thing}${count === 1 ? "" : "s"}`;
const gibibytes = (mib) => (mib >= 1024 ? `${(mib / 1024).toFixed(1)} GiB` : `${mib.toFixed(0)} MiB`);

/** A coloured piece of a bar. It shows the longest of its `labels` that fits, and all of it when pointed at. */
function piece(kind, style, title, labels) {
  const node = h(`span.piece.${kind}`, { style, title });
  new ResizeObserver(() => {
    for (const text of [...labels, ""]) {
      node.textContent = text;
      if (node.scrollWidth <= node.clientWidth) break;
    }
  }).observe(node);
  return node;
}

/** `pieces` are [kind, name, milliseconds]. The bar is as wide as their sum is of `whole`. */
function bar(pieces, whole) {
  const shown = pieces.filter(([, , ms]) => ms > 0);
  const total = sum(shown.map(([, , ms]) => ms));
  const nodes = shown.map(([kind, name, ms]) => piece(kind, { width: share(ms, total) }, `${name}: ${duration(ms)}`, [name]));
  return h("div", null, h("div.bar", { style: { width: share(total, whole) } }, nodes));
}

/** An empty column is left out. In a narrow window, those after the first `main` go on a line of their own. */
function table(heads, rows, main = heads.length) {
  const isFilled = heads.map((_, at) => rows.some((cells) => cells[at]));
  const line = (tag, cells) => h("tr", null, cells.map((cell, at) => isFilled[at] && h(at < main ? tag : `${tag}.aside`, null, cell)));
  return h("table", null, line("th", heads), rows.map((cells) => line("td", cells)));
}

/** Replacing a list closes it, if the reader has it open. So that is done only when it has changed. */
function offer(picker, names, chosen) {
  if (names.join("\n") !== [...picker.options].map((option) => option.value).join("\n")) {
    picker.replaceChildren(...names.map((name) => h("option", { value: name }, name)));
  }
  if (picker.value !== chosen) picker.value = chosen;
}

/** Notes the keyboard's focus and the card that is being read. It returns what puts both back, among new cards. */
function notePlace(parent) {
  const controls = (card) => [...card.querySelectorAll("a, button, summary, canvas")];
  const focused = parent.contains(document.activeElement) && document.activeElement.closest("[id]");
  const at = focused && controls(focused).indexOf(document.activeElement);
  const read = scrollY > 0 && [...parent.children].find((card) => card.getBoundingClientRect().bottom > 0);
  const top = read && read.getBoundingClientRect().top;
  const successor = (card) => card && document.getElementById(card.id);
  return () => {
    if (successor(focused)) controls(successor(focused))[at]?.focus({ preventScroll: true });
    if (successor(read)) scrollBy(0, successor(read).getBoundingClientRect().top - top);
  };
}

/** What the reader has chosen, in the URL of the page or of the TensorBoard around it. */
class Choices {
  constructor(owner = window) {
    this.owner = owner;
    this.values = Object.fromEntries(new URLSearchParams(owner.location.search));
  }

  get(name) {
    return this.values[`stallwatch.${name}`];
  }

  /** A value of null removes the choice. */
  set(changes) {
    const url = new URL(this.owner.location.href);
    for (const [name, value] of Object.entries(changes)) this.values[`stallwatch.${name}`] = value ?? undefined;
    for (const [name, value] of Object.entries(this.values).filter(([name]) => name.startsWith("stallwatch."))) {
      if (value === undefined) url.searchParams.delete(name);
      else url.searchParams.set(name, value);
    }
    // A notebook's frame has no URL to keep them in.
    if (url.protocol !== "about:") this.owner.history.replaceState(this.owner.history.state, "", url);
  }
}
