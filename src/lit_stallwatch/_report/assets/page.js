const MOST_RANKS = 16;

function partsBar(breakdown, whole) {
  const total = sum(Object.values(breakdown));
  const pieces = PARTS.filter((part) => breakdown[part]).map((part) => {
    const style = { width: share(breakdown[part], total), background: colour(part) };
    const title = `${label(part)}: ${duration(breakdown[part])}`;
    return h("span", { style, title }, breakdown[part] / whole > 0.085 ? label(part) : "");
  });
  return h("div.bar", { style: { width: share(total, whole) } }, pieces);
}

function verdict(loop, findings, runTime) {
  const top = findings.find((finding) => finding.severity === "warning");
  const rows = [h("div.row", null, "Now", h("div", null, partsBar(loop.breakdown_ms, loop.step_ms)), duration(loop.step_ms))];
  if (loop.fixed_step_ms !== null && findings.some((each) => each.severity === "warning" && each.basis !== "bound")) {
    const style = { width: share(loop.fixed_step_ms, loop.step_ms), background: "var(--good)", color: "var(--card)" };
    const less = `${Math.round(100 * (1 - loop.fixed_step_ms / loop.step_ms))}% less time`;
    rows.push(h("div.row", null, "All fixed", h("div.bar", null, h("span", { style }, less)), duration(loop.fixed_step_ms)));
  }
  const shown = PARTS.filter((part) => loop.breakdown_ms[part] > loop.step_ms / 500 || part === "data_wait");
  const legend = shown.map((part) => key(colour(part), `${label(part)} ${duration(loop.breakdown_ms[part])}`));
  if (loop.hidden_data_wait_ms > loop.step_ms / 100) legend.push(h("span", null, `hidden data wait ${duration(loop.hidden_data_wait_ms)}`));
  const first = top && h("p", null, h("b", null, "Fix first: "), `${top.title}. ${top.gain}`);
  const detail = loop.detail ?? loop.summary; // a stored report has only the summary
  const reason = detail && h("p", null, detail);
  return h("section", { id: "verdict" }, h("h1", null, `${loop.steps ? loop.headline : "No step has been timed"}.`), reason, first, rows, h("div.legend", null, legend), runTime && h("p.dim", null, runTime));
}

function findingCard(finding, loop) {
  const rank = loop.ranks && finding.rank !== null && !finding.names_rank && h("span.dim", null, ` on rank ${finding.rank}`);
  const sites = finding.sites.map((site, at) => {
    const repeated = finding.sites.slice(0, at).some((other) => other.place === site.place);
    return [(site.file || site.op) && h("div.dim", null, [site.place, site.facts].filter(Boolean).join(" · ")), site.text && !repeated && h("pre.source", null, site.text)];
  });
  const code = new Set([finding, ...finding.sites].map((each) => each.code));
  return h(
    finding.severity === "warning" ? "section.finding.warning" : "div.finding.note",
    null,
    h("h2", null, finding.short_gain && h("span.badge", null, finding.saving === null ? finding.short_gain : `saves ${finding.short_gain}`), finding.title, rank),
    sites,
    h("p", null, finding.message),
    h("p", null, h("b", null, "Fix: "), finding.fix),
    [...code].map((line) => line && h("pre.fix", null, line)),
    finding.timeline && timeline(finding, finding.timeline.after_others),
  );
}

function notesTitle(notes) {
  const unpriced = notes.filter((each) => each.cost_unknown);
  if (!unpriced.length) return "Harmless syncs and other notes";
  const inLibraries = unpriced.every((each) => each.subject);
  return `${inLibraries ? "Syncs inside libraries" : "Syncs of unknown cost"}, and other notes`;
}

function table(heads, rows) {
  const line = (tag, cells) => h("tr", null, cells.map((cell) => h(tag, null, cell)));
  return h("table", null, line("th", heads), rows.map((cells) => line("td", cells)));
}

function opportunitiesCard(cards, loop) {
  return h("section", { id: "opportunities" }, h("h2", null, "Opportunities, each by itself"), loop.in_use && h("p.dim", null, loop.in_use), cards);
}

function computeCard(loop) {
  const cells = (row) => {
    const line = row.file && h("span", { title: row.text ?? "" }, `${row.file.split(/[/\\]/).pop()}:${row.line}`);
    return [row.name, line, `${(100 * row.share).toFixed(1)}%`, duration(row.ms), duration(row.backward_ms), row.speed];
  };
  const by = (what, rows) => rows.length > 0 && h("div.scrolls", null, table([what, "Line", "Share", "A step", "Of that, backward", "Speed"], rows.map(cells)));
  return h("section", { id: "compute" }, h("h2", null, "Where compute goes"), by("Module", loop.modules), by("Operator", loop.operators));
}

function ranksCard(loop, findings) {
  const slow = findings.find((finding) => finding.names_rank && finding.subject);
  const whole = Math.max(...loop.ranks.map((rank) => rank.step_ms ?? 0));
  const shown = loop.ranks.filter((rank, at) => at < MOST_RANKS || rank.rank === slow?.rank);
  const rows = shown.map((rank) =>
    h(rank.rank === slow?.rank ? "div.row.slow" : "div.row", null, `Rank ${rank.rank}`, h("div", null, partsBar(rank.breakdown_ms, whole)), duration(rank.step_ms)),
  );
  return h(
    "section",
    { id: "ranks" },
    h("h2", null, "Ranks"),
    rows,
    slow && h("p.dim", null, `Ranks keep in step, so their totals are alike. Rank ${slow.rank} is slow in ${label(slow.subject)}; the extra time of the others is spent waiting for it.`),
    shown.length < loop.ranks.length && h("p.dim", null, `${loop.ranks.length - shown.length} more ranks are in report.json.`),
  );
}

/** The whole page. `show` may be called again with newer data, and keeps what the reader has chosen. */
class Page {
  constructor(root, ...controls) {
    document.head.append(h("style", null, STYLE));
    this.picker = h("select", { id: "loop", onchange: () => this.show(this.data) });
    this.loopControl = h("label", { hidden: true }, "Loop ", this.picker);
    this.about = h("span");
    this.main = h("main");
    this.zooms = {};
    root.append(h("nav", null, h("b", null, "StallWatch"), controls, this.loopControl, this.about), this.main);
    this.scheme = matchMedia("(prefers-color-scheme: dark)");
    this.scheme.onchange = () => this.setDark(this.scheme.matches);
    this.setDark(this.scheme.matches);
  }

  setDark(dark) {
    document.documentElement.classList.toggle("dark", dark);
    this.chart?.draw();
  }

  say(heading, ...details) {
    this.loopControl.hidden = true;
    this.about.textContent = "";
    this.main.replaceChildren(h("section", { id: "empty" }, h("h1", null, heading), details));
  }

  show(data) {
    this.data = data;
    const names = Object.keys(data.loops);
    if (!names.length) return this.say("No step has been measured yet.", data.caveats.map((caveat) => h("p", null, caveat)));
    const name = names.includes(this.picker.value) ? this.picker.value : names[0];
    this.picker.replaceChildren(...names.map((each) => h("option", { value: each, selected: each === name }, each)));
    this.loopControl.hidden = false;
    const [loop, run] = [data.loops[name], data.run];
    const about = [`${loop.steps.toLocaleString("en")} steps`, run.device, run.world_size > 1 && `${run.world_size} ranks`];
    this.about.textContent = [...about, run.batch_size && `batch ${run.batch_size}`, run.precision].filter(Boolean).join(" · ");

    const findings = data.findings.filter((finding) => finding.loop === name);
    const cards = (some) => some.map((each) => findingCard(each, loop));
    const opportunities = findings.filter((each) => each.is_opportunity);
    const notes = findings.filter((each) => each.severity === "note" && !each.is_opportunity);
    const calls = loop.calls.map((call) => [call.name, duration(call.host_ms), call.ops.join(", "), call.meaning]);
    const sections = [
      verdict(loop, findings, data.run_time),
      cards(findings.filter((each) => each.severity === "warning")),
      (opportunities.length || loop.in_use) && opportunitiesCard(cards(opportunities), loop),
      loop.operators.length && computeCard(loop),
      loop.ranks && ranksCard(loop, findings),
      loop.series && this.stepsCard(name, loop),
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
    this.chart = new StepChart(loop, this.zooms[name], (zoom) => (this.zooms[name] = zoom));
    const pauses = [...new Set(loop.series.pauses.map((pause) => pause[2]))].join(", ");
    const legend = [
      key("var(--bad)", "spike"),
      loop.hidden_data_wait_ms !== null && key("color-mix(in srgb, var(--data_wait) 45%, transparent)", "hidden data wait, which costs nothing"),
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
