function block(start, end, whole, kind, text) {
  const wide = (end - start) / whole;
  const style = { left: share(start, whole), width: share(end - start, whole) };
  if (PARTS.includes(kind)) style.background = colour(kind);
  const fitting = [text].flat().find((each) => wide > each.length * 0.0075) ?? "";
  const classes = PARTS.includes(kind) ? "" : `.${kind}${wide > 0.01 ? ".wide" : ""}`;
  return h(`span${classes}`, { style, title: `${[text].flat()[0]}: ${duration(end - start)}` }, fitting);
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
  const launches = ["forward", "backward", "optimizer"].includes(what);
  const names = what === "data_wait" ? ["loads the next batch", "loads"] : [...(launches ? [`queues ${what}`] : []), what];
  return block(start, end, whole, PARTS.includes(what) ? what : "other", names);
}

function lanes(step, whole, place) {
  const saved = () => step.step_ms < whole * 0.99 && block(step.step_ms, whole, whole, "saved", [`${duration(whole - step.step_ms)} saved`, "saved"]);
  const lane = (name, ...blocks) => h("div.lane", null, name, h("div.track", null, blocks));
  const work = step.device.map(([start, end, what]) => block(start, end, whole, PARTS.includes(what) ? what : "other", [`runs ${what}`, what]));
  const visible = step.device.filter(([start, end]) => end - start > whole / 400);
  const idle = gaps(visible, step.step_ms).map(([start, end]) => block(start, end, whole, "idle", [`idle ${duration(end - start)}`, "idle"]));
  return [lane("Host", step.host.map((span) => hostBlock(span, whole, place))), lane("GPU", work, idle, saved())];
}

/** One step as it runs now, and the same step as the replay says that it will run. */
function timeline(finding, othersFirst) {
  const { now, fixed } = finding.timeline;
  const whole = Math.max(now.step_ms, fixed.step_ms);
  const place = finding.sites.length === 1 && finding.sites[0].file ? ` at ${finding.sites[0].place.split(/[\\/]/).pop()}` : "";
  const idle = sum(gaps(now.device, now.step_ms).map(([start, end]) => end - start));
  return h(
    "div.picture",
    null,
    h("b", null, `${othersFirst ? "With the other findings fixed" : "Now"}: ${duration(now.step_ms)} a step, with the GPU idle for ${duration(idle)}`),
    lanes(now, whole, place),
    h("b", null, `${finding.basis === "bound" ? "At the very best" : "Once fixed"}: ${duration(fixed.step_ms)}`),
    lanes(fixed, whole, ""),
    h("p.dim", null, finding.lesson),
  );
}
