function block(start, end, whole, kind, labels) {
  const style = { left: share(start, whole), width: share(end - start, whole) };
  return piece(`${kind}${(end - start) / whole > 0.01 ? ".wide" : ""}`, style, `${labels[0]}: ${duration(end - start)}`, labels);
}

function gaps(spans, until) {
  const found = [];
  let reached = 0;
  for (const [start, end] of [...spans, [until, until]]) {
    if (start > reached) found.push([reached, start]);
    reached = Math.max(reached, end);
  }
  return found;
}

function hostBlock([start, end, what], whole, place) {
  if (what === "wait") return block(start, end, whole, "wait", [`waits for the GPU${place}`, "waits for the GPU", "waits"]);
  if (what === "other_wait") return block(start, end, whole, "other_wait", ["waits for another reason", "other wait"]);
  const launches = ["forward", "backward", "optimizer"].includes(what);
  const names = what === "data_wait" ? ["loads the next batch", "loads"] : [...(launches ? [`starts ${what}`] : []), what];
  return block(start, end, whole, PARTS.includes(what) ? what : "other", names);
}

/** A gap may hold kernels that are too short to see. Its idle time leaves them out. */
function idleBlock(start, end, whole, device) {
  const working = device.filter(([from, to]) => from >= start && to <= end).reduce((sum, [from, to]) => sum + to - from, 0);
  return block(start, end, whole, "idle", [`idle ${duration(end - start - working)}`, "idle"]);
}

function lanes(step, whole, place) {
  const saved = () => step.step_ms < whole * 0.99 && block(step.step_ms, whole, whole, "saved", [`${duration(whole - step.step_ms)} saved`, "saved"]);
  const lane = (name, ...blocks) => h("div.lane", null, name, h("div.track", null, blocks));
  const work = step.device.map(([start, end, what]) => block(start, end, whole, PARTS.includes(what) ? what : "other", [`runs ${what}`, what]));
  const visible = step.device.filter(([start, end]) => end - start > whole / 400);
  const idle = gaps(visible, step.step_ms).map(([start, end]) => idleBlock(start, end, whole, step.device));
  return [lane("Python", step.host.map((span) => hostBlock(span, whole, place))), lane("GPU", work, idle, saved())];
}

/** One traced step as it runs now, and as it will run. Its length isn't given: a card's figures are of all steps. */
function timeline(finding) {
  const { now, fixed, after_others: othersFirst } = finding.timeline;
  const whole = Math.max(now.step_ms, fixed.step_ms);
  const place = finding.sites.length === 1 && finding.sites[0].file ? ` at ${finding.sites[0].place.split(/[\\/]/).pop()}` : "";
  const kinds = new Set([now, fixed].flatMap((step) => [...step.host, ...step.device]).map(([, , what]) => what));
  const names = { ...Object.fromEntries(PARTS.map((part) => [part, label(part)])), wait: "this finding's wait", other_wait: "another wait" };
  const swatch = (kind, text) => h("span", null, h(`i.piece.${kind}`), text);
  const legend = Object.entries(names).filter(([kind]) => kinds.has(kind)).map(([kind, text]) => swatch(kind, text));
  return h(
    "div.picture",
    null,
    h("b", null, othersFirst ? "One step, with the other findings fixed" : "One step, now"),
    lanes(now, whole, place),
    h("b", null, finding.basis === "bound" ? "At the very best" : "Once fixed"),
    lanes(fixed, whole, ""),
    h("div.legend", null, legend, swatch("idle.wide", "the GPU is idle")),
    h("p.dim", null, finding.lesson, " This is one replayed step, so its times can differ from the means above."),
  );
}
