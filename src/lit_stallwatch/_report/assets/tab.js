const REFRESH_MS = 5000;

async function get(route) {
  const response = await fetch(new URL(route, import.meta.url));
  if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
  return response.json();
}

/** TensorBoard calls this once. The tab then follows the chosen run, or the latest until one is chosen. */
export async function render() {
  let chosen = null;
  let shown = null;
  const picker = h("select", { id: "run", onchange: () => refresh((chosen = picker.value)) });
  const control = h("label", { hidden: true }, "Run ", picker);
  const page = new Page(document.body, control);

  const board = window.parent.document.body;
  const followTheme = () => page.setDark(board.classList.contains("dark-mode"));
  if (window.parent !== window) {
    new MutationObserver(followTheme).observe(board, { attributeFilter: ["class"] });
    followTheme();
  }

  async function refresh() {
    const { runs, remote } = await get("runs");
    const run = runs.find((each) => each.name === chosen) ?? runs.at(-1);
    control.hidden = !run;
    if (runs.map((each) => each.name).join("\n") !== [...picker.options].map((option) => option.value).join("\n")) {
      picker.replaceChildren(...runs.map((each) => h("option", { value: each.name }, each.name)));
    }
    if (!run) {
      shown = null;
      return page.say(
        "No StallWatch run was found under this log folder.",
        remote && h("p", null, "This tab reads local folders only. Open the run's report.html, or copy the folder here."),
        h("p", null, "Add the callback to a job, and start TensorBoard on the folder that it logs to. This page fills in by itself."),
        h("pre", null, "from lit_stallwatch import StallWatch\n\ntrainer = Trainer(callbacks=[StallWatch()])"),
      );
    }
    picker.value = run.name;
    if (shown === `${run.name}@${run.version}`) return;
    const data = await get(`report?run=${encodeURIComponent(run.name)}`);
    if (picker.value !== run.name) return;
    if (!shown?.startsWith(`${run.name}@`)) page.zooms = {};
    shown = `${run.name}@${run.version}`;
    page.show(data);
  }

  for (;;) {
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      if (!shown) page.say("The run could not be loaded.", h("p", null, String(error)));
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}
