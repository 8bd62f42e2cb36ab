const REFRESH_MS = 5000;
const TIMEOUT_MS = 120000; // a limit: a server that has hung is as good as lost
const QUIET_S = 120; // a choice: a running job writes every second, unless a step takes longer

async function get(route) {
  const response = await fetch(new URL(route, import.meta.url), { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
  return response.json();
}

function ago(seconds) {
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds >= 2 * size);
  return `${counted(Math.floor(seconds / size), unit)} ago`;
}

/** TensorBoard calls this once. The tab opens on the latest run, and stays with it until another is chosen. */
export async function render() {
  const choices = new Choices(window.parent);
  let shown = null; // { name, version, at }
  const picker = h("select", { id: "run", onchange: () => choose(picker.value) });
  const control = h("label", { hidden: true }, "Run ", picker);
  const page = new Page(document.body, choices, control);

  const board = window.parent.document.body;
  const followTheme = () => page.setDark(board.classList.contains("dark-mode"));
  if (window.parent !== window) {
    new MutationObserver(followTheme).observe(board, { attributeFilter: ["class"] });
    followTheme();
  }

  function choose(run) {
    choices.set({ run, zoom: null, step: null });
    shown = null;
    page.banner.textContent = "";
    page.say(`Loading ${run}.`);
    return refresh();
  }

  /** Saying it again at each refresh would undo the selection of text that is being copied. */
  function sayOnce(heading, ...details) {
    if (document.querySelector("#empty h1")?.textContent !== heading) page.say(heading, ...details);
  }

  async function load() {
    const { runs, remote } = await get("runs");
    const name = choices.get("run") ?? runs.at(-1)?.name;
    const run = runs.find((each) => each.name === name);
    control.hidden = !runs.length;
    if (runs.length) offer(picker, [...new Set([name, ...runs.map((each) => each.name)])].sort(), name);
    if (!run && shown) {
      page.banner.textContent = `The run ${name} is no longer under this log folder. These figures are from ${shown.at.toLocaleTimeString()}.`;
      return;
    }
    if (!run && runs.length) return sayOnce(`There is no run ${name} under this log folder.`, h("p", null, "Choose another above."));
    if (!run) {
      return sayOnce(
        "No StallWatch run was found under this log folder.",
        remote && h("p", null, "This tab reads local folders only. Open the run's report.html, or copy the folder here."),
        h("p", null, "Run a job with StallWatch, and start TensorBoard on the folder that it logs to. This page fills in by itself."),
        h("pre", null, "from lit_stallwatch import StallWatch\n\ntrainer = Trainer(callbacks=[StallWatch()])"),
      );
    }
    choices.set({ run: name });
    if (shown?.name !== run.name || shown.version !== run.version) {
      const data = await get(`report?run=${encodeURIComponent(run.name)}`);
      if (choices.get("run") !== run.name) return;
      if (shown?.name === run.name && page.isInUse) {
        page.banner.textContent = "";
        return picker.parentNode.after(held);
      }
      page.show(data);
    }
    held.remove();
    shown = { name: run.name, version: run.version, at: new Date() };
    page.banner.textContent = run.age_s > QUIET_S ? `This run last wrote ${ago(run.age_s)}.` : "";
  }

  const held = h("span", { id: "held" }, "Newer figures will show once nothing is selected.");

  async function refresh() {
    try {
      await load();
    } catch (error) {
      if (!shown) return page.say("The run could not be loaded.", h("p", null, `${error.message}. This page keeps trying.`));
      page.banner.textContent = `TensorBoard gives no newer figures (${error.message}). These are from ${shown.at.toLocaleTimeString()}, and may be stale.`;
    }
  }

  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => {
      setTimeout(resolve, REFRESH_MS);
      document.onvisibilitychange = resolve; // a reader who comes back sees no old figures
    });
  }
}
