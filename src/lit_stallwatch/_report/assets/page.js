/** The whole page. `show` may be called again with newer data, and keeps what the reader has chosen. */
class Page {
  constructor(root, choices = new Choices(), ...controls) {
    document.head.append(h("style", null, STYLE));
    this.picker = h("select", { id: "loop", onchange: () => this.chooseLoop(this.picker.value) });
    this.loopControl = h("label", { hidden: true }, "Loop ", this.picker);
    this.about = h("span");
    this.main = h("main");
    this.choices = choices;
    this.banner = h("div", { id: "banner", role: "status" });
    root.append(h("nav", null, h("b", null, "StallWatch"), controls, this.loopControl, this.about), this.banner, this.main);
    this.scheme = matchMedia("(prefers-color-scheme: dark)");
    this.scheme.onchange = () => this.setDark(this.scheme.matches);
    this.setDark(this.scheme.matches);
  }

  setDark(dark) {
    document.documentElement.classList.toggle("dark", dark);
    this.chart?.draw();
  }

  /** Whether new data would take something from under the reader's hands. */
  get isInUse() {
    return Boolean(this.chart?.drag) || !getSelection().isCollapsed;
  }

  chooseLoop(loop) {
    this.choices.set({ loop, zoom: null, step: null });
    this.show(this.data);
  }

  say(heading, ...details) {
    this.chart = this.opened = null;
    this.loopControl.hidden = true;
    this.about.textContent = "";
    this.main.replaceChildren(h("section", { id: "empty" }, h("h1", null, heading), details));
  }

  show(data) {
    this.data = data;
    const names = Object.keys(data.loops);
    if (!names.length) return this.say("No step has been measured yet.", data.caveats.map((caveat) => h("p", null, caveat)));
    // It opens on the loop with the most to gain, and stays there.
    const largest = data.findings.find((each) => each.severity === "warning" || each.is_opportunity);
    const name = (this.opened = [this.choices.get("loop"), this.opened, largest?.loop, names[0]].find((each) => names.includes(each)));
    this.picker.replaceChildren(...names.map((each) => h("option", { value: each, selected: each === name }, each)));
    this.loopControl.hidden = false;
    const [loop, run] = [data.loops[name], data.run];
    const about = [counted(loop.steps, "step"), run.device, run.world_size > 1 && `${run.world_size} ranks`];
    this.about.textContent = [...about, run.batch_size && `batch ${run.batch_size}`, run.precision].filter(Boolean).join(" · ");

    const findings = data.findings.filter((finding) => finding.loop === name);
    const cards = (some) => some.map((each) => findingCard(each, loop));
    const opportunities = findings.filter((each) => each.is_opportunity);
    const notes = findings.filter((each) => each.severity === "note" && !each.is_opportunity);
    const calls = loop.calls.map((call) => [call.name, duration(call.host_ms), call.ops.join(", "), call.meaning]);
    const sections = [
      verdict(data, name),
      cards(findings.filter((each) => each.severity === "warning")),
      (opportunities.length || loop.in_use) && opportunitiesCard(cards(opportunities), loop),
      loop.operators.length && computeCard(loop),
      loop.ranks && ranksCard(loop, findings),
      loop.series && this.stepsCard(name, loop),
      data.run_parts.length && runCard(data),
      memoryCard(data, loop),
      this.folded("notes", notesTitle(notes), cards(notes)),
      calls.length && this.folded("calls", "What the top calls of the profile mean", [table(["Call", "A step", "From", ""], calls)], calls.length),
      this.folded("caveats", "Caveats", data.caveats.map((caveat) => h("p", null, caveat))),
    ];
    this.main.replaceChildren(...sections.flat().filter(Boolean));
  }

  folded(id, title, children, count = children.length) {
    const open = document.getElementById(id)?.open ?? id === "caveats";
    return count && h("details.card", { id, open }, h("summary", null, `${title} (${count})`), children);
  }

  stepsCard(name, loop) {
    const numbers = (choice) => (/^\d+(-\d+)?$/.test(this.choices.get(choice)) ? this.choices.get(choice).split("-").map(Number) : []);
    const [zoom, [step]] = [numbers("zoom"), numbers("step")];
    const onChange = (zoom, step) => this.choices.set({ loop: name, zoom: zoom?.join("-") ?? null, step: step?.toString() ?? null });
    this.chart = new StepChart(loop, zoom.length === 2 ? zoom : null, step, onChange);
    const pauses = [...new Set(loop.series.pauses.map((pause) => pause[2]))].join(", ");
    const legend = [
      key("var(--bad)", "spike"),
      loop.hidden_data_wait_ms !== null && key("color-mix(in srgb, var(--data_wait) 45%, transparent)", "loading while the GPU is busy, which costs nothing"),
      loop.series.windows.length > 0 && key("var(--line)", "profiler window"),
      pauses && key("var(--good)", pauses),
    ];
    const slowest = loop.slowest_steps.map((step) => [step.step, duration(step.step_ms), step.cause]);
    return h(
      "section",
      { id: "steps" },
      h("h2", null, "Every step", loop.ranks && h("span.dim", null, ` of rank ${loop.ranks[0].rank}`)),
      this.chart.node,
      h("div.legend", null, legend),
      slowest.length > 0 && table(["Slowest steps", "Time", "Cause"], slowest),
    );
  }
}
