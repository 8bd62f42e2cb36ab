/** The whole page. `show` may be called again with newer data, and keeps what the reader has chosen. */
class Page {
  constructor(root, choices = new Choices(), ...controls) {
    document.head.append(h("style", null, STYLE));
    this.picker = h("select", { id: "loop", onchange: () => this.chooseLoop(this.picker.value) });
    this.loopControl = h("label", { hidden: true }, "Loop ", this.picker);
    this.about = h("span");
    this.main = h("main");
    this.choices = choices;
    this.charts = new Map(); // by run and loop. Each keeps its zoom and its selected step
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
    this.chart = null;
    this.loopControl.hidden = true;
    this.about.textContent = "";
    this.main.replaceChildren(h("section", { id: "empty" }, h("h1", null, heading), details));
  }

  show(data) {
    Object.assign(this, { data, chart: null });
    if (data.problem) return this.say("This run can't be read.", h("p", null, data.problem));
    const names = Object.keys(data.loops);
    if (!names.length) return this.say("There is no step to show.", data.caveats.map((caveat) => h("p", null, caveat)));
    // It opens on the loop with the most to gain, and stays there.
    const largest = data.findings[data.first[0]] ?? data.findings.find((each) => each.severity === "warning" || each.is_opportunity);
    const name = (this.opened = [this.choices.get("loop"), this.opened, largest?.loop, names[0]].find((each) => names.includes(each)));
    offer(this.picker, names, name);
    this.loopControl.hidden = false;
    const [loop, run] = [data.loops[name], data.run];
    const about = [counted(loop.steps, "step"), run.device, run.world_size > 1 && `${run.world_size} ranks`];
    this.about.textContent = [...about, run.batch_size && `batch ${run.batch_size}`, run.precision].filter(Boolean).join(" · ");

    const findings = data.findings.filter((finding) => finding.loop === name);
    const cards = (some) => some.map((each) => findingCard(each, loop, tops.includes(each)));
    // What is to be fixed first has the first card, be it a warning or an opportunity.
    const tops = data.first.map((at) => data.findings[at]).filter((each) => each.loop === name);
    const opportunities = findings.filter((each) => each.is_opportunity && !tops.includes(each));
    const notes = findings.filter((each) => each.severity === "note" && !each.is_opportunity && !each.stands_out);
    const calls = loop.calls.map((call) => [call.name, duration(call.host_ms), call.ops.join(", "), call.meaning]);
    const restorePlace = notePlace(this.main);
    const sections = [
      verdict(data, name, (card) => this.goTo(card)),
      cards([...tops, ...findings.filter((each) => each.stands_out && !tops.includes(each))]),
      (opportunities.length || loop.in_use) && opportunitiesCard(cards(opportunities), loop),
      loop.operators.length && computeCard(loop),
      loop.ranks && ranksCard(loop, findings),
      loop.series && loop.steps > 1 && this.stepsCard(name, loop),
      data.run_parts.length && runCard(data),
      memoryCard(data, loop),
      this.folded("notes", "Notes", cards(notes), notes.map((each) => each.title)),
      calls.length && this.folded("calls", "What the top calls of the profile mean", table(["Call", "A step", "From", ""], calls, 2), calls.map(([name]) => name)),
      this.folded("caveats", "Caveats", data.caveats.map((caveat) => h("p", null, caveat)), data.caveats),
    ];
    this.main.replaceChildren(...sections.flat().filter(Boolean));
    this.chart?.draw();
    restorePlace();
  }

  goTo(card) {
    if (card.loop !== this.opened) this.chooseLoop(card.loop);
    document.getElementById(card.id).scrollIntoView();
  }

  /** While it is closed, a line gives as many of its `contents` as fit. */
  folded(id, title, children, contents) {
    const open = document.getElementById(id)?.open ?? id === "caveats";
    const summary = h("summary", null, `${title} (${contents.length})`, h("span.dim", null, contents.join(" · ")));
    return contents.length && h("details.card", { id, open }, summary, children);
  }

  /** The chart that the reader left, or a new one as the URL has it. */
  chartOf(name) {
    const place = JSON.stringify([this.choices.get("run"), name]);
    const numbers = (choice) => (/^\d+(-\d+)?$/.test(this.choices.get(choice)) ? this.choices.get(choice).split("-").map(Number) : []);
    const [zoom, [step = null]] = (this.choices.get("loop") ?? name) === name ? [numbers("zoom"), numbers("step")] : [[], []];
    const remember = () => this.choices.set({ loop: name, zoom: chart.zoom?.join("-"), step: chart.selected?.toString() });
    const chart = this.charts.get(place) ?? new StepChart(zoom.length === 2 ? zoom : null, step, remember);
    this.charts.set(place, chart);
    if (chart.zoom || chart.selected !== null) remember();
    return chart;
  }

  stepsCard(name, loop) {
    const chart = (this.chart = this.chartOf(name));
    chart.update(loop, this.data.run.device !== "cpu");
    const pauses = [...new Set(loop.series.pauses.map((pause) => pause[2]))].join(", ");
    const legend = [
      partsOf(loop).filter((part) => loop.breakdown_ms[part]).map((part) => key(colour(part), label(part))),
      key("var(--bad)", "spike"),
      chart.showsHidden && key("color-mix(in srgb, var(--data_wait) 45%, transparent)", "hidden: loading while the GPU is busy, which costs nothing"),
      loop.series.windows.length > 0 && key("var(--line)", "profiler window"),
      pauses && key("var(--good)", pauses),
    ];
    const slowest = loop.slowest_steps.map((step) => [h("button.link", null, step.step), duration(step.step_ms), step.cause]);
    const list = table(["Slowest steps", "Time", "Cause"], slowest);
    [...list.rows].slice(1).forEach((row, at) => (row.onclick = () => chart.goTo(loop.series.causes[at][0])));
    return h(
      "section",
      { id: "steps" },
      h("h2", null, "Every step", loop.ranks && h("span.dim", null, ` of rank ${loop.ranks[0].rank}`)),
      chart.node,
      h("div.legend", null, legend),
      slowest.length > 0 && list,
    );
  }
}
