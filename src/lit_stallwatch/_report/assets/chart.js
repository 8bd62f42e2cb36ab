const COLUMNS = PARTS.length + 1; // the parts, then hidden data wait
const LEFT = 62; // of the bars, in pixels
const SPIKES = { top: 18, floor: 54 }; // the lane above the bars
const BARS_TOP = 70;
const AXIS_HEIGHT = 24;
const HIDDEN_HEIGHT = 26;
const LABEL_WIDTH = 60;
const SLOW_RATIO = 1.5; // of a slow step to the usual one
const STEPS_AROUND = 50; // on each side of a step that is zoomed to

function floats(packed) {
  return new Float32Array(Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0)).buffer);
}

const quantile = (values, part) => values.toSorted((a, b) => a - b)[Math.floor(part * (values.length - 1))];

/** Every step as a stacked bar. Where a bar holds many it shows their mean, and a lane above it their slowest. */
class StepChart {
  /** `zoom` and `selected` count the loop's steps from 0. What the reader sees has the steps' own numbers. */
  constructor(zoom, selected, onChange) {
    Object.assign(this, { zoom, selected, onChange, drag: null, pointer: null, bars: [] });
    this.canvas = h("canvas", { role: "img", tabIndex: 0, ariaLabel: "The time of every step, by part. The arrow keys go from step to step." });
    this.readout = h("div.dim.readout");
    this.reset = h("button", { onclick: () => this.showAll() }, "Show all steps");
    this.node = h("div", null, this.canvas, this.readout, this.reset);
    this.canvas.onpointerdown = (event) => {
      this.drag = [event.offsetX, event.offsetX];
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => this.point(event.offsetX);
    this.canvas.onpointerup = () => this.endDrag();
    this.canvas.onpointercancel = () => (this.drag = null);
    this.canvas.onpointerleave = () => this.point(null);
    this.canvas.ondblclick = () => this.showAll();
    this.canvas.onkeydown = (event) => this.press(event);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** Takes the loop's latest figures. */
  update(loop, onGpu) {
    const { series } = loop;
    Object.assign(this, { loop, series, mean: floats(series.mean), numbers: floats(series.numbers), worst: floats(series.worst) });
    this.causes = new Map(series.causes);
    this.buckets = this.mean.length / COLUMNS;
    this.showsHidden = onGpu && loop.hidden_data_wait_ms > loop.step_ms / 500;
    if (this.zoom?.[0] >= loop.steps) this.zoom = null;
    if (this.selected >= loop.steps) this.selected = null;
  }

  /** The buckets in view. The zoom is kept in steps, as buckets grow while a job runs. */
  get range() {
    const [from, to] = (this.zoom ?? [0, this.loop.steps]).map((step) => step / this.series.stride);
    return [Math.floor(from), Math.min(Math.max(Math.ceil(to), Math.floor(from) + 1), this.buckets)];
  }

  bucketAt(x) {
    const [from, to] = this.range;
    const at = from + ((x - LEFT) / (this.canvas.clientWidth - LEFT)) * (to - from);
    return Math.min(Math.max(Math.floor(at), from), to - 1);
  }

  barAt(bucket) {
    return this.bars.find((bar) => bar.from <= bucket && bucket < bar.to);
  }

  get selectedBar() {
    return this.selected === null ? undefined : this.barAt(Math.floor(this.selected / this.series.stride));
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
    const steps = Math.min(to * this.series.stride, this.loop.steps) - from * this.series.stride;
    return { from, to, steps, mean, total: sum(mean.slice(0, PARTS.length)), worst };
  }

  change(zoom, selected) {
    Object.assign(this, { zoom, selected, pointer: null });
    this.onChange();
    this.draw();
  }

  showAll() {
    this.canvas.focus({ preventScroll: true }); // as the button hides
    this.change(null, this.selected);
  }

  /** Selects a step, and comes near enough to tell it from its neighbours. */
  goTo(step) {
    const around = STEPS_AROUND * this.series.stride;
    this.change(this.loop.steps > 4 * around ? [Math.max(step - around, 0), step + around] : null, step);
    this.node.scrollIntoView({ block: "nearest" });
  }

  endDrag() {
    const drag = this.drag?.toSorted((a, b) => a - b);
    this.drag = null;
    if (!drag) return;
    if (drag[1] - drag[0] < 5) {
      const { step } = this.barAt(this.bucketAt(drag[0])).worst;
      return this.change(this.zoom, step === this.selected ? null : step);
    }
    this.change([this.bucketAt(drag[0]), this.bucketAt(drag[1]) + 1].map((bucket) => bucket * this.series.stride), this.selected);
  }

  press(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") return this.change(this.zoom, null);
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    const next = this.selectedBar ? this.bars[this.bars.indexOf(this.selectedBar) + move] : this.bars[0];
    if (next) this.change(this.zoom, next.worst.step);
  }

  point(x) {
    this.pointer = x;
    if (!this.drag) return this.describe();
    this.drag[1] = x ?? this.drag[1];
    this.draw();
  }

  isProfiled(step) {
    return this.series.windows.some(([first, end]) => first <= step && step < end);
  }

  /** The selected step itself, whatever the zoom. A long run keeps the parts only of each bucket's slowest. */
  selectedStep() {
    const bucket = Math.floor(this.selected / this.series.stride);
    const group = this.gather(bucket, bucket + 1);
    const listed = this.loop.slowest_steps[this.series.causes.findIndex(([step]) => step === this.selected)];
    const known = [group.worst, this.kept, listed && { step: this.selected, number: listed.step, total: listed.step_ms, parts: [] }];
    this.kept = known.find((each) => each?.step === this.selected);
    return this.kept ? { worst: this.kept, steps: 1 } : group;
  }

  describe() {
    const selected = this.selected !== null && this.selectedStep();
    const bar = (this.pointer !== null && this.barAt(this.bucketAt(this.pointer))) || selected;
    const [from, to] = this.range;
    const help = `Steps ${this.numbers[3 * from]} to ${this.numbers[3 * to - 1]}. Drag to zoom. Point at a step for its parts, and click to keep it.`;
    this.readout.textContent = bar ? this.words(bar) : help;
  }

  words({ worst, steps }) {
    const parts = PARTS.map((part, at) => worst.parts[at] > worst.total / 100 && `${label(part)} ${duration(worst.parts[at])}`).filter(Boolean);
    const among = steps > 1 ? `, the slowest of ${steps.toLocaleString("en")} here` : "";
    const cause = this.causes.has(worst.step) && `, slow because of ${this.causes.get(worst.step)}`;
    const untimed = worst.step < this.series.start_up ? ", in start-up" : this.isProfiled(worst.step) ? ", under the profiler" : "";
    return `Step ${worst.number}${among}: ${duration(worst.total)}${cause || untimed}${parts.length ? ` (${parts.join(", ")})` : ""}`;
  }

  draw() {
    this.reset.hidden = !this.zoom;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    if (width <= LEFT) return;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const style = getComputedStyle(this.canvas);
    const ink = (name, alpha = 1) => Object.assign(pen, { fillStyle: style.getPropertyValue(`--${name}`), globalAlpha: alpha });

    const [from, to] = this.range;
    const count = Math.min(to - from, Math.floor((width - LEFT) / 2) || 1);
    const edge = (index) => from + Math.floor((index * (to - from)) / count);
    this.bars = Array.from({ length: count }, (_, index) => this.gather(edge(index), edge(index + 1)));
    // The scale fits the usual steps. One far above it is cut off, and the lane above has its size.
    const top = 1.35 * Math.max(quantile(this.bars.map((bar) => bar.total), 0.9), 1e-3);
    const floor = height - AXIS_HEIGHT - (this.showsHidden ? HIDDEN_HEIGHT + 4 : 0);
    const x = (bucket) => LEFT + ((bucket - from) / (to - from)) * (width - LEFT);
    const y = (ms) => floor - Math.min(ms / top, 1) * (floor - BARS_TOP);

    this.drawBars(ink, x, y, top, floor);
    this.drawSpikes(pen, ink, x);
    this.drawMarks(ink, (step) => x(step / this.series.stride), floor);
    pen.clearRect(0, 0, LEFT, height);
    ink("dim").textAlign = "right";
    for (const ms of [0, top / 2, top]) pen.fillText(ms ? duration(ms) : "0", LEFT - 6, y(ms) + 4);
    pen.fillText("slowest", LEFT - 6, SPIKES.floor - 4);
    if (this.showsHidden) pen.fillText("hidden", LEFT - 6, floor + 22);
    pen.fillText(`step ${this.numbers[3 * to - 1]}`, width, height - 6);
    pen.textAlign = "left";
    pen.fillText(`step ${this.numbers[3 * from]}`, LEFT, height - 6);
    if (this.drag) ink("dim", 0.25).fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], floor);
    const selected = this.selectedBar;
    if (selected) ink("text").fillRect((x(selected.from) + x(selected.to)) / 2 - 1, SPIKES.floor + 2, 2, floor - SPIKES.floor + 4);
    this.describe();
  }

  drawBars(ink, x, y, top, floor) {
    const mostHidden = Math.max(...this.bars.map((bar) => bar.mean[PARTS.length]), top / 4);
    for (const bar of this.bars) {
      const [left, wide] = this.columnOf(bar, x);
      let stacked = 0;
      PARTS.forEach((part, at) => {
        ink(part).fillRect(left, y(stacked + bar.mean[at]), wide, y(stacked) - y(stacked + bar.mean[at]));
        stacked += bar.mean[at];
      });
      if (this.showsHidden) ink("data_wait", 0.45).fillRect(left, floor + 4, wide, (HIDDEN_HEIGHT * bar.mean[PARTS.length]) / mostHidden);
    }
  }

  columnOf(bar, x) {
    const room = x(bar.to) - x(bar.from);
    return [x(bar.from), room > 5 ? room - 1 : room + 0.5];
  }

  /** What each slow step took beyond a usual one, on the scale of the slowest in view. Those that stand out are red. */
  drawSpikes(pen, ink, x) {
    const usual = this.loop.latency_ms?.median ?? this.loop.step_ms;
    const isTimed = ({ worst }) => worst.step >= this.series.start_up && !this.isProfiled(worst.step);
    const slow = this.bars.filter((bar) => bar.worst.total > SLOW_RATIO * usual).sort((a, b) => b.worst.total - a.worst.total);
    const most = Math.max(slow.find(isTimed)?.worst.total ?? 0, 3 * usual) - usual;
    // Among many steps one is always slow by chance, so a spike has to stand above the other bars' slowest.
    const chance = quantile(this.bars.map((bar) => bar.worst.total), this.bars[0].steps > 1 ? 0.9 : 0.75);
    const height = (bar) => Math.min((bar.worst.total - usual) / most, 1) * (SPIKES.floor - SPIKES.top);
    const isSpike = (bar) => isTimed(bar) && bar.worst.total > SLOW_RATIO * chance && bar.worst.total - usual > most / 10;
    ink("line").fillRect(LEFT, SPIKES.floor, this.canvas.clientWidth, 1);
    for (const bar of slow.toReversed()) {
      const [left, wide] = this.columnOf(bar, x);
      const extra = isSpike(bar) ? Math.max(4 - wide, 0) : 0;
      ink(isSpike(bar) ? "bad" : "other").fillRect(left - extra / 2, SPIKES.floor, wide + extra, -height(bar));
    }
    // The slowest timed step always has its label. Where others would overlap, the larger has its own.
    const taken = [];
    pen.textAlign = "center";
    for (const bar of [slow.find(isTimed), ...slow.filter(isSpike), ...slow.filter((bar) => !isTimed(bar))].filter(Boolean)) {
      const middle = Math.min(Math.max((x(bar.from) + x(bar.to)) / 2, LEFT + LABEL_WIDTH / 2), this.canvas.clientWidth - LABEL_WIDTH / 2);
      if (taken.some((other) => Math.abs(other - middle) < LABEL_WIDTH)) continue;
      ink(isSpike(bar) ? "bad" : "dim").fillText(duration(bar.worst.total), middle, SPIKES.floor - height(bar) - 4);
      taken.push(middle);
    }
    pen.textAlign = "left";
  }

  drawMarks(ink, x, floor) {
    for (const [first, end] of this.series.windows) {
      ink("text", 0.12).fillRect(x(first), SPIKES.floor + 1, Math.max(x(end) - x(first), 2), floor - SPIKES.floor - 1);
      if (x(end) - x(first) > 50) ink("dim").fillText("window", x(first) + 4, BARS_TOP - 4);
    }
    for (const [step, , what] of this.series.pauses) {
      const tall = what === "epoch boundary" ? 10 : floor - BARS_TOP;
      ink("good", this.series.pauses.length > 100 ? 0.3 : 1).fillRect(x(step) - 1, BARS_TOP, 2, tall);
    }
  }
}
