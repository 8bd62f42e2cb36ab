"""A comparison as text and as JSON."""

import msgspec

from lit_stallwatch._model.comparison import BeforeAfter, Comparison
from lit_stallwatch._report.phrases import MIN_SHOWN_SHARE, short_gain, where
from lit_stallwatch._words import number, percent, plain


def comparison_text(comparison: Comparison) -> str:
    lines = []
    for name, side in (("Before", comparison.before), ("After", comparison.after)):
        lines += [f"{name}: {side.path}", *(f"  Caveat: {caveat}" for caveat in side.caveats)]
    lines += [f"These runs differ in {difference}" for difference in comparison.differences]
    for name, loop in comparison.loops.items():
        verdict = "unknown"
        if loop.change is not None:
            verdict = f"{percent(abs(loop.change))} {'more' if loop.change > 0 else 'less'} time"
            old, new = loop.samples_per_step.before, loop.samples_per_step.after
            verdict += " for a sample" if old and new and old != new else ""
            verdict += ", which is within the runs' noise" if abs(loop.change) <= (loop.noise or 0) else ""
        lines.append(f"{name}: {_ms(loop.step_ms.before)} -> {_ms(loop.step_ms.after)} ms a step ({verdict})")
        for what, pair, worded in (
            ("samples a second", loop.samples_per_s, number),
            ("tokens a second", loop.tokens_per_s, number),
            ("of the GPU's peak arithmetic", loop.flops_utilization, percent),
        ):
            if pair.before or pair.after:
                sides = ("unknown" if value is None else worded(value) for value in (pair.before, pair.after))
                lines.append(f"  {' -> '.join(sides)} {what}")
        least = MIN_SHOWN_SHARE * (loop.step_ms.before or 0)
        lines += [
            _part(part, ms) for part, ms in loop.breakdown_ms.items() if max(ms.before or 0, ms.after or 0) >= least
        ]
    for heading, findings in (("Gone", comparison.gone), ("New", comparison.new), ("Still there", comparison.kept)):
        if findings:
            lines += [f"{heading}:", *(f"  {short_gain(each):>12}  {each.title}{where(each)}" for each in findings)]
    if comparison.predicted_saving is not None and comparison.measured_saving is not None:
        predicted, measured = percent(comparison.predicted_saving), percent(comparison.measured_saving)
        if comparison.not_predicted:
            lines += [
                f"Saving measured, for all the changes: {measured}.",
                f"Saving predicted, for only some of them: {predicted}. These can't be added to that:",
                *(f"  {title}" for title in comparison.not_predicted),
            ]
        else:
            lines.append(f"Saving predicted: {predicted}. Measured: {measured}.")
    if abs((saving := comparison.measured_saving or 0) + (next(iter(comparison.loops.values())).change or 0)) > 0.02:
        lines.append(
            f"With validation and epoch boundaries: {percent(abs(saving))} {'less' if saving > 0 else 'more'} time."
        )
    return "\n".join(map(plain, lines))


def comparison_json(comparison: Comparison) -> str:
    data = msgspec.to_builtins(comparison)
    del data["not_predicted"]
    for finding in (*data["gone"], *data["new"], *data["kept"]):
        del finding["timeline"]
    return msgspec.json.format(msgspec.json.encode(data)).decode()


def _ms(value: float | None) -> str:
    return "unknown" if value is None else number(value)


def _part(part: str, ms: BeforeAfter) -> str:
    change = "" if ms.before is None or ms.after is None else f"  {ms.after - ms.before:+.1f}"
    return f"  {part.replace('_', ' '):<11}{_ms(ms.before):>8} -> {_ms(ms.after):>8} ms{change}"
