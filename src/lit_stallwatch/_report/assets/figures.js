const MOST_RANKS = 16;
const ALIKE = 1.1; // a choice: totals within a tenth of each other read as the same
const RUN_COLOURS = { training: "backward", validation: "optimizer", checkpoints: "checkpoint", "epoch boundaries": "data_wait", "start-up": "callbacks", StallWatch: "logging", other: "other" };

/** Of a loop or a rank. A wait for the other ranks is drawn apart from the part that holds it. */
function partsBar({ breakdown_ms: parts, communication_ms: waits }, whole) {
  const pieces = (part) => [[part, label(part), parts[part] - (waits[part] ?? 0)], ["communication", "communication", waits[part]]];
  return bar(PARTS.flatMap(pieces), whole);
}

const partsOf = (loop) => PARTS.filter((part) => loop.breakdown_ms[part] > loop.step_ms / 500 || part === "data_wait");

function verdict(data, name, goTo) {
  const loop = data.loops[name];
  const tops = data.first.map((at) => data.findings[at]);
  const mention = (finding) => [
    h("button.link", { onclick: () => goTo(finding) }, finding.title),
    `${finding.loop === name ? "" : `, in the ${finding.loop} loop`}. ${finding.gain}`,
  ];
  const first = tops.length > 0 && h("p", { id: "first" }, tops.map((each, at) => [h("b", null, at ? " Then: " : "Fix first: "), ...mention(each)]));
  const elsewhere = data.findings.filter((each) => each.stands_out && each.loop !== name && !tops.includes(each));
  const together = data.together && h("p", null, data.together);
  const rows = [h("div.row", null, "A step", partsBar(loop, loop.step_ms), duration(loop.step_ms))];
  const gains = loop.fixed_step_ms !== null && loop.fixed_step_ms < loop.step_ms * 0.99;
  if (gains && data.findings.some((each) => each.loop === name && each.severity === "warning" && each.basis !== "bound")) {
    rows.push(h("div.row", null, data.covers_all ? "All fixed" : "Predicted", bar([["fixed", data.covers_all ? "the step, once fixed" : "with only the estimated warnings fixed", loop.fixed_step_ms]], loop.step_ms), duration(loop.fixed_step_ms)));
  }
  const legend = partsOf(loop).map((part) => key(colour(part), `${label(part)} ${duration(loop.breakdown_ms[part])}`));
  if (loop.exposed_communication_ms) legend.push(key("var(--communication)", `of those, communication ${duration(loop.exposed_communication_ms)}`));
  if (data.run.device !== "cpu" && loop.hidden_data_wait_ms > loop.step_ms / 100) legend.push(h("span", null, `and ${duration(loop.hidden_data_wait_ms)} of loading while the GPU is busy`));
  const detail = loop.detail ?? loop.summary; // a stored report has only the summary
  const base = "Every saving is a share of the run's time, start-up aside.";
  return h(
    "section",
    { id: "verdict" },
    h("h1", null, `${loop.steps ? loop.headline : "No step has been timed"}.`),
    first,
    elsewhere.map((each) => h("p", null, h("b", null, "Also: "), mention(each))),
    together,
    detail && h("p", null, detail),
    loop.throughput && h("p", { id: "throughput" }, loop.throughput),
    rows,
    h("div.legend", null, legend),
    h("p.dim", null, [loop.steps_told, data.findings.some((each) => each.saving) && base].filter(Boolean).join(" ")),
  );
}

function runCard(data) {
  const whole = sum(data.run_parts.map(([, ms]) => ms));
  const parts = data.run_parts.filter(([, ms]) => ms > whole / 200).map(([name, ms]) => [RUN_COLOURS[name] ?? "forward", name, ms]);
  const legend = parts.map(([kind, name, ms]) => key(colour(kind), `${name} ${percent(ms / whole)}`));
  return h("section", { id: "run-time" }, h("h2", null, "Where the run's time goes"), h("div.row", null, "The run", bar(parts, whole), duration(whole)), h("div.legend", null, legend));
}

function computeCard(loop) {
  const by = (what, rows) => {
    const most = Math.max(...rows.map((row) => row.ms));
    // A name comes once. Where it is called from several lines, the others follow the largest.
    const groups = [...new Set(rows.map((row) => row.name))].map((name) => rows.filter((row) => row.name === name));
    const cells = (row, at, group) => {
      const line = row.file ? h("span", { title: row.text ?? "" }, `${row.file.split(/[/\\]/).pop()}:${row.line}`) : group.length > 1 && "line unknown";
      const passes = bar([["forward", "forward", row.ms - row.backward_ms], ["backward", "backward", row.backward_ms]], most);
      return [at ? h("span.also", null, "and elsewhere") : row.name, h("div.small", null, passes), percent(row.share), duration(row.ms), line, row.speed];
    };
    return rows.length > 0 && table([what, "", "Share", "A step", "Line", "Speed"], groups.flatMap((group) => group.map(cells)), 4);
  };
  const legend = h("div.legend", null, key(colour("forward"), "forward, or the optimizer"), key(colour("backward"), "backward"));
  return h("section", { id: "compute" }, h("h2", null, "Where compute goes"), h("p.dim", null, loop.of_operators), by("Module", loop.modules), by("Operator", loop.operators), legend);
}

function memoryCard(data, loop) {
  const { peak_memory_bytes: peak, device_memory_bytes: all } = data.run;
  const gauge = peak && all && h("div.row", null, "GPU peak", h("div.gauge", null, h("div", { style: { width: share(peak, all) } })), percent(peak / all));
  const history = (name, column) => {
    const points = (loop.series?.memory ?? []).filter((point) => point[column]);
    const most = Math.max(...points.map((point) => point[column]));
    const columns = points.map((point) => h("i", { style: { height: share(point[column], most) }, title: `Step ${point[0]}: ${gibibytes(point[column])}` }));
    const [first, last] = [points[0], points.at(-1)];
    return (
      points.length > 2 && [
        h("div.row", null, name, h("div.columns", null, columns), gibibytes(last[column])),
        h("p.dim", null, `From ${gibibytes(first[column])} at step ${first[0]} to ${gibibytes(last[column])} at step ${last[0]}.`),
      ]
    );
  };
  const rows = [gauge, history("GPU", 1), history("Host", 2)].filter(Boolean);
  return rows.length > 0 && h("section", { id: "memory" }, h("h2", null, "Memory"), data.memory && h("p", null, data.memory), rows);
}

function ranksCard(loop, findings) {
  const slow = findings.find((finding) => finding.names_rank && finding.subject);
  const totals = loop.ranks.map((rank) => rank.step_ms ?? 0);
  const whole = Math.max(...totals);
  const shown = loop.ranks.filter((rank, at) => at < MOST_RANKS || rank.rank === slow?.rank);
  const rows = shown.map((rank) =>
    h(rank.rank === slow?.rank ? "div.row.slow" : "div.row", null, `Rank ${rank.rank}`, partsBar(rank, whole), duration(rank.step_ms)),
  );
  const alike = whole <= ALIKE * Math.min(...totals) ? "Ranks keep in step, so their totals are alike. " : "";
  const waits = shown.filter((rank) => rank.exposed_communication_ms).map((rank) => `rank ${rank.rank} ${duration(rank.exposed_communication_ms)}`);
  return h(
    "section",
    { id: "ranks" },
    h("h2", null, "Ranks"),
    rows,
    slow && h("p.dim", null, `${alike}Rank ${slow.rank} is slow in ${label(slow.subject)}, and the others wait for it.`),
    waits.length > 0 && h("p.dim", null, `Communication that nothing overlaps, in each step: ${waits.join(", ")}.`),
    shown.length < loop.ranks.length && h("p.dim", null, `report.json has ${counted(loop.ranks.length - shown.length, "more rank")}.`),
  );
}
