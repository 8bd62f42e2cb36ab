const MOST_RANKS = 16;
const ALIKE = 1.1; // a choice: totals within a tenth of each other read as the same
const LEAST_SHARE = 0.001; // of compute, for a row of its tables
const RUN_COLOURS = { training: "backward", validation: "optimizer", checkpoints: "checkpoint", "epoch boundaries": "data_wait", "start-up": "callbacks", StallWatch: "logging", other: "other" };

/** Of a loop or a rank. A wait for the other ranks is drawn apart from the part that holds it. */
function partsBar({ breakdown_ms: parts, communication_ms: waits }, whole) {
  const pieces = (part) => [[part, label(part), parts[part] - (waits[part] ?? 0)], ["communication", "communication", waits[part]]];
  return bar(PARTS.flatMap(pieces), whole);
}

const partsOf = (loop) => PARTS.filter((part) => loop.breakdown_ms[part] > loop.step_ms / 500 || part === "data_wait");

function partsLegend(loop, withTimes) {
  const time = (ms) => (withTimes ? ` ${duration(ms)}` : "");
  const keys = partsOf(loop).map((part) => key(colour(part), `${label(part)}${time(loop.breakdown_ms[part])}`));
  const waits = withTimes ? "of those, communication" : "communication that nothing overlaps";
  return [...keys, loop.exposed_communication_ms > 0 && h("span", null, h("i.piece.communication"), `${waits}${time(loop.exposed_communication_ms)}`)];
}

/** The step after the fix that saves most, and after the others too where that is shorter. Each is [name, labels, ms]. */
function predictions(data, name) {
  const { step_ms: now, fixed_step_ms: joint } = data.loops[name];
  const top = data.findings[data.first.at(-1)];
  const first = top?.loop === name && top.after_ms < now * 0.99 && top.after_ms;
  const isPriced = data.findings.some((each) => each.loop === name && each.severity === "warning" && each.basis !== "bound");
  const showsJoint = isPriced && joint !== null && joint < (first || now) * 0.99;
  const labels = ["with warnings and notes fixed, but no opportunity or ceiling", "warnings and notes fixed", "with the rest fixed"];
  // A warning of harm comes before the largest saving, and has no bar of its own.
  const [title, ...firstLabels] = data.first.length > 1 ? ["Second fix", `with only this fixed: ${top.title}`, "with only the second fixed", "once fixed"] : ["First fix", "with only that fixed", "once fixed"];
  return [first && [title, firstLabels, first], showsJoint && [data.covers_all ? "All fixed" : "Predicted", labels, joint]].filter(Boolean);
}

function verdict(data, name, goTo) {
  const loop = data.loops[name];
  const tops = data.first.map((at) => data.findings[at]);
  const link = (target, text) => h("a", { href: "#", onclick: (event) => (event.preventDefault(), goTo(target)) }, text);
  const mention = (finding) => [link(finding, finding.title), `${finding.loop === name ? "" : `, in the ${finding.loop} loop`}. ${finding.gain}`];
  const first = tops.length > 0 && h("p", { id: "first" }, tops.map((each, at) => [h("b", null, at ? " Then: " : "Fix first: "), ...mention(each)]));
  const elsewhere = data.findings.filter((each) => each.stands_out && each.loop !== name && !tops.includes(each));
  const predicted = predictions(data, name);
  const fixedBar = (labels, ms) => h("div.bar", { style: { width: share(ms, loop.step_ms) } }, piece("fixed", { width: "100%" }, labels[0], labels));
  const legend = partsLegend(loop, true);
  if (data.run.device !== "cpu" && loop.hidden_data_wait_ms > loop.step_ms / 100) legend.push(h("span", null, `and ${duration(loop.hidden_data_wait_ms)} of loading while the GPU is busy`));
  const detail = loop.detail ?? loop.summary; // a stored report has only the summary
  const base = "Every saving is a share of the run's time, start-up aside.";
  const smallPrint = [loop.steps_told, data.findings.some((each) => each.saving) && base].filter(Boolean).map((sentence) => `${sentence} `);
  return h(
    "section",
    { id: "verdict" },
    h("h1", null, `${loop.steps ? loop.headline : "No step has been timed"}.`),
    first,
    elsewhere.map((each) => h("p", null, h("b", null, "Also: "), mention(each))),
    data.together && h("p", null, data.together),
    detail && h("p", null, detail),
    loop.throughput && h("p", { id: "throughput" }, loop.throughput),
    h("div.row", null, "A step", partsBar(loop, loop.step_ms), duration(loop.step_ms)),
    predicted.map(([title, labels, ms]) => h("div.row", null, title, fixedBar(labels, ms), duration(ms))),
    h("div.legend", null, legend),
    h("p.dim", null, smallPrint, data.caveats.length > 0 && link({ id: "caveats", loop: name }, `See ${counted(data.caveats.length, "caveat")}.`)),
  );
}

function runCard(data) {
  const whole = sum(data.run_parts.map(([, ms]) => ms));
  const parts = data.run_parts.filter(([, ms]) => ms > whole / 200).map(([name, ms]) => [RUN_COLOURS[name] ?? "forward", name, ms]);
  const legend = parts.map(([kind, name, ms]) => key(colour(kind), `${name} ${percent(ms / whole)}`));
  return h("section", { id: "run-time" }, h("h2", null, "Where the run's time goes"), h("div.row", null, "The run", bar(parts, whole), duration(whole)), h("div.legend", null, legend));
}

function computeCard(loop) {
  const by = (what, all) => {
    const rows = all.filter((row) => row.share >= LEAST_SHARE);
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
  const slow = findings.find((finding) => finding.kind === "straggler");
  const totals = loop.ranks.map((rank) => rank.step_ms ?? 0);
  const whole = Math.max(...totals);
  const shown = loop.ranks.filter((rank, at) => at < MOST_RANKS || rank.rank === slow?.rank);
  const rows = shown.map((rank) =>
    h(rank.rank === slow?.rank ? "div.row.slow" : "div.row", null, `Rank ${rank.rank}`, partsBar(rank, whole), duration(rank.step_ms)),
  );
  const alike = whole <= ALIKE * Math.min(...totals) ? "Ranks keep in step, so their totals are alike. " : "";
  const cause = slow && (slow.subject ? `is slow in ${label(slow.subject)}` : "reaches the collectives last");
  const waits = loop.ranks.filter((rank) => rank.exposed_communication_ms !== null).sort((a, b) => a.exposed_communication_ms - b.exposed_communication_ms);
  const [least, most] = [waits[0], waits.at(-1)].map((rank) => rank && `${duration(rank.exposed_communication_ms)} on rank ${rank.rank}`);
  const range = waits.length > 1 ? `from ${least} to ${most}. It includes waiting, so a rank that lags has the least` : least;
  return h(
    "section",
    { id: "ranks" },
    h("h2", null, "Ranks"),
    rows,
    h("div.legend", null, partsLegend(loop, false)),
    h("p", null, slow ? `${alike}Rank ${slow.rank} ${cause}, and the others wait for it.` : "No one rank was found to hold the others up."),
    loop.exposed_communication_ms > 0 && waits.length > 0 && h("p.dim", null, `Communication in a step takes ${range}.`),
    shown.length < loop.ranks.length && h("p.dim", null, `report.json has ${counted(loop.ranks.length - shown.length, "more rank")}.`),
  );
}
