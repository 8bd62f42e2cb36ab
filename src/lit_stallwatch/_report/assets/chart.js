const COLUMNS = PARTS.length + 1; // the parts, then hidden data wait
const MARGIN = { left: 56, top: 16, bottom: 58 };
const HIDDEN_HEIGHT = 26;
const LABEL_WIDTH = 60;

function floats(packed) {
  return new Float32Array(Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0)).buffer);
}

/** Every step as a stacked bar. Where a pixel holds many, it shows their mean, and the slowest as a spike. */
class StepChart {
  /** `zoom` and `selected` count the loop's steps from 0. What the reader sees has the steps' own numbers. */
  constructor(loop, zoom, selected, onChange) {
    Object.assign(this, { loop, series: loop.series, selected, onChange, mean: floats(loop.series.mean), drag: null });
    this.numbers = floats(loop.series.numbers);
    this.causes = new Map(loop.series.causes);
    this.worst = floats(loop.series.worst);
    this.buckets = this.mean.length / COLUMNS;
    this.canvas = h("canvas", { role: "img", ariaLabel: "The time of every step, by part" });
    this.readout = h("div.dim.readout");
    this.reset = h("button", { onclick: () => this.zoomTo(null) }, "Show all steps");
    this.node = h("div", null, this.canvas, this.readout, this.reset);
    this.zoom = zoom && zoom[0] < loop.steps ? zoom : null;
    this.canvas.onpointerdown = (event) => {
      this.drag = [event.offsetX, event.offsetX];
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => this.point(event.offsetX);
    this.canvas.onpointerup = () => this.endDrag();
    this.canvas.onpointercancel = () => (this.drag = null);
    this.canvas.onpointerleave = () => this.draw();
    this.canvas.ondblclick = () => this.zoomTo(null);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** The buckets in view. The zoom is kept in steps, as buckets grow while a job runs. */
  get range() {
    const [from, to] = (this.zoom ?? [0, this.loop.steps]).map((step) => step / this.series.stride);
    return [Math.floor(from), Math.min(Math.max(Math.ceil(to), Math.floor(from) + 1), this.buckets)];
  }

  bucketAt(x) {
    const [from, to] = this.range;
    const at = from + ((x - MARGIN.left) / (this.canvas.clientWidth - MARGIN.left)) * (to - from);
    return Math.min(Math.max(Math.floor(at), from), to - 1);
  }

  /** The mean of some buckets, and the slowest step in them. */
  gather(from, to) {
    const mean = new Array(COLUMNS).fill(0);
    let worst = { total: -1 };
    for (let bucket = from; bucket < to; bucket++) {
      const own = this.mean.subarray(bucket * COLUMNS, (bucket + 1) * COLUMNS);
      own.forEach((ms, column) => (mean[column] += ms / (to - from)));
      const at = bucket * (COLUMNS + 1);
      const [step, parts] = this.worst.length ? [this.worst[at], this.worst.subarray(at + 1, at + COLUMNS + 1)] : [bucket, own];
      const total = sum(parts.subarray(0, PARTS.length));
      if (total > worst.total) worst = { step, number: this.numbers[3 * bucket + 1], total, parts };
    }
    return { from, to, mean, total: sum(mean.slice(0, PARTS.length)), worst };
  }

  zoomTo(zoom) {
    this.zoom = zoom;
    this.onChange(zoom, this.selected);
    this.draw();
  }

  endDrag() {
    const drag = this.drag?.toSorted((a, b) => a - b);
    this.drag = null;
    if (!drag) return;
    if (drag[1] - drag[0] < 5) {
      const { step } = this.barAt(this.bucketAt(drag[0])).worst;
      this.selected = step === this.selected ? null : step;
      return this.zoomTo(this.zoom);
    }
    this.zoomTo([this.bucketAt(drag[0]), this.bucketAt(drag[1]) + 1].map((bucket) => bucket * this.series.stride));
  }

  point(x) {
    if (this.drag) {
      this.drag[1] = x;
      this.draw();
    }
    this.describe(this.barAt(this.bucketAt(x)));
  }

  barAt(bucket) {
    return this.bars.find((bar) => bar.from <= bucket && bucket < bar.to);
  }

  describe({ worst, from, to }) {
    const steps = (to - from) * this.series.stride;
    const parts = PARTS.map((part, at) => worst.parts[at] > worst.total / 100 && `${label(part)} ${duration(worst.parts[at])}`);
    const among = steps > 1 ? `, the slowest of ${steps.toLocaleString("en")} here` : "";
    const cause = this.causes.has(worst.step) ? `, slow because of ${this.causes.get(worst.step)}` : "";
    this.readout.textContent = `Step ${worst.number}${among}: ${duration(worst.total)}${cause} (${parts.filter(Boolean).join(", ")})`;
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    if (width <= MARGIN.left) return;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const style = getComputedStyle(this.canvas);
    const ink = (name, alpha = 1) => Object.assign(pen, { fillStyle: style.getPropertyValue(`--${name}`), globalAlpha: alpha });

    const [from, to] = this.range;
    const count = Math.min(to - from, Math.floor((width - MARGIN.left) / 2) || 1);
    const edge = (index) => from + Math.floor((index * (to - from)) / count);
    this.bars = Array.from({ length: count }, (_, index) => this.gather(edge(index), edge(index + 1)));
    // The scale fits the usual steps. One far above it is cut off, and marked.
    const totals = this.bars.map((bar) => bar.total).sort((a, b) => a - b);
    const top = 1.35 * Math.max(totals[Math.floor(0.9 * (count - 1))], 1e-3);
    const floor = height - MARGIN.bottom;
    const x = (bucket) => MARGIN.left + ((bucket - from) / (to - from)) * (width - MARGIN.left);
    const y = (ms) => floor - Math.min(ms / top, 1) * (floor - MARGIN.top);

    this.drawBars(pen, ink, x, y, top, floor);
    this.drawMarks(pen, ink, (step) => x(step / this.series.stride), floor);
    ink("card").clearRect(0, 0, MARGIN.left, height);
    ink("dim").textAlign = "right";
    for (const ms of [0, top / 2, top]) pen.fillText(ms ? duration(ms) : "0", MARGIN.left - 6, y(ms) + 4);
    if (this.loop.hidden_data_wait_ms !== null) pen.fillText("hidden", MARGIN.left - 6, floor + 20);
    const [first, last] = [this.numbers[3 * from], this.numbers[3 * to - 1]];
    pen.fillText(`step ${last.toLocaleString("en")}`, width, height - 8);
    pen.textAlign = "left";
    pen.fillText(`step ${first.toLocaleString("en")}`, MARGIN.left, height - 8);
    if (this.drag) ink("dim", 0.25).fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], floor);
    this.reset.hidden = !this.zoom;
    this.readout.textContent = `Steps ${first} to ${last}. Drag to zoom. Point at a step for its parts, and click to keep it.`;
    const selected = this.barAt(Math.floor((this.selected ?? -1) / this.series.stride));
    if (!selected) return;
    ink("text").fillRect((x(selected.from) + x(selected.to)) / 2 - 1, MARGIN.top, 2, floor - MARGIN.top + 4);
    this.describe(selected);
  }

  drawBars(pen, ink, x, y, top, floor) {
    const usual = this.loop.latency_ms?.median ?? this.loop.step_ms;
    const mostHidden = Math.max(...this.bars.map((bar) => bar.mean[PARTS.length]), top / 4);
    const spikes = [];
    for (const bar of this.bars) {
      const left = x(bar.from);
      const room = x(bar.to) - left;
      const wide = room > 5 ? room - 1 : room + 0.5;
      const profiled = this.series.windows.some(([first, end]) => first <= bar.worst.step && bar.worst.step < end);
      const spike = bar.worst.total > 1.5 * usual && !profiled;
      if (spike) ink("bad", 0.55).fillRect(left, y(bar.worst.total), wide, y(bar.total) - y(bar.worst.total));
      let stacked = 0;
      PARTS.forEach((part, at) => {
        ink(part).fillRect(left, y(stacked + bar.mean[at]), wide, y(stacked) - y(stacked + bar.mean[at]));
        stacked += bar.mean[at];
      });
      ink("data_wait", 0.45).fillRect(left, floor + 4, wide, (HIDDEN_HEIGHT * bar.mean[PARTS.length]) / mostHidden);
      if (!spike) continue;
      ink("bad").fillRect(left + wide / 2 - 2, y(bar.worst.total) - 7, 4, 4);
      if (bar.worst.total > top) spikes.push([bar.worst.total, left + wide / 2 + 5]);
    }
    // Where labels would overlap, the larger spike has its own.
    const taken = [];
    for (const [ms, beside] of spikes.sort((a, b) => b[0] - a[0])) {
      const left = beside + LABEL_WIDTH > this.canvas.clientWidth ? beside - 10 - pen.measureText(duration(ms)).width : beside;
      if (taken.some((other) => Math.abs(other - left) < LABEL_WIDTH)) continue;
      ink("bad").fillText(duration(ms), left, MARGIN.top - 4);
      taken.push(left);
    }
  }

  drawMarks(pen, ink, x, floor) {
    for (const [first, end] of this.series.windows) {
      const wide = Math.max(x(end) - x(first), 2);
      ink("text", 0.12).fillRect(x(first), MARGIN.top, wide, floor - MARGIN.top);
      if (wide > 45) ink("dim").fillText("window", x(first) + 4, MARGIN.top + 13);
    }
    for (const [step, , what] of this.series.pauses) {
      const tall = what === "epoch boundary" ? 10 : floor - MARGIN.top;
      ink("good", this.series.pauses.length > 100 ? 0.3 : 1).fillRect(x(step) - 1, MARGIN.top, 2, tall);
    }
  }
}
