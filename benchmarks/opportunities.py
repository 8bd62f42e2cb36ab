"""The savings given for settings, against what each setting gains on library models. Needs a GPU.

    python benchmarks/opportunities.py [NAME...] [--compile] [--keep FOLDER]

A job is watched as its tutorial writes it. It is then timed with each setting alone, and with none before, between and
after. A folder that already has a job's run is only analysed again, which needs no GPU.
"""

import argparse
import gc
import json
import logging
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from library_jobs import JOBS, MORE_JOBS, SMALL

from lit_stallwatch import StallWatch, analyze

MODELS = {name: job for name, job in (JOBS | MORE_JOBS).items() if name != "photos"}
HELD_OUT = ("llama", "swin", "segmenter")  # these played no part in developing the estimates
ESTIMATED = ("tf32", "mixed_precision", "fused_optimizer")
SETTLE_STEPS, TIMED_STEPS, WATCHED_STEPS = (2, 2, 26) if SMALL else (8, 20, 48)


class Stopwatch(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx in (SETTLE_STEPS, SETTLE_STEPS + TIMED_STEPS):
            if not SMALL:
                torch.cuda.synchronize()
            self.began, self.ended = getattr(self, "ended", None), time.perf_counter()


def fit(kind, made, settings, callback, steps):
    job = kind(made)
    if "fused_optimizer" in settings:
        job.configure_optimizers = lambda: torch.optim.AdamW(job.parameters(), lr=1e-5, fused=True)
    if "channels_last" in settings:
        job.net.to(memory_format=torch.channels_last)
    if "attention" in settings:
        job.net.set_attn_implementation("sdpa")
    if "compile" in settings:
        job.net = torch.compile(job.net, mode="reduce-overhead")
    torch.set_float32_matmul_precision("high" if "tf32" in settings else "highest")
    options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "devices": 1}
    options["precision"] = "bf16-mixed" if "mixed_precision" in settings else "32-true"
    trainer = pl.Trainer(callbacks=[callback], max_epochs=1, limit_train_batches=steps, **options)
    trainer.strategy.teardown = lambda: None  # the weights stay on the GPU
    with redirect_stdout(tempfile.TemporaryFile("w")):  # the progress bar
        trainer.fit(job)
    if "channels_last" in settings:
        job.net.to(memory_format=torch.contiguous_format)
    if "attention" in settings:
        job.net.set_attn_implementation("eager")
    job.zero_grad()
    gc.collect()


def step_ms(kind, made, *settings):
    fit(kind, made, settings, stopwatch := Stopwatch(), SETTLE_STEPS + TIMED_STEPS + 1)
    return (stopwatch.ended - stopwatch.began) * 1e3 / TIMED_STEPS


def measure(name, root, *, compiled):
    kind = MODELS[name]
    made = (first := kind()).net, first.batch
    settings = [*ESTIMATED, *["attention"] * (name == "bert")]
    settings += ["channels_last"] * any(isinstance(each, torch.nn.Conv2d) for each in made[0].modules())
    fit(kind, made, (), StallWatch(dirpath=root / name), WATCHED_STEPS)
    plain, times = [step_ms(kind, made)], {}
    for at, setting in enumerate(settings + ["compile"] * compiled):
        times[setting] = step_ms(kind, made, setting)
        plain += [step_ms(kind, made)] if at in (1, len(settings) - 1) else []
    (root / f"{name}.json").write_text(json.dumps({"plain": plain, "with": times}))
    return made


def judge(name, root):
    """The saving given for each setting, the one measured, and the setting that is ranked first."""
    times = json.loads((root / f"{name}.json").read_text())
    measured = {setting: 1 - ms / np.median(times["plain"]) for setting, ms in times["with"].items()}
    offered = [each for each in analyze(root / name).to_dict()["findings"] if each["kind"] == "setting"]
    return {each["subject"]: each for each in offered}, measured, np.median(times["plain"])


def cell(finding, measured):
    given = "none" if not finding else f"{'≤' * (finding['basis'] == 'bound')}{100 * finding['saving']:.0f}"
    return "" if not finding and measured is None else f"{given} / {'?' if measured is None else round(100 * measured)}"


def print_table(names, root):
    columns = (*ESTIMATED, "channels_last", "attention", "compile")
    print(
        f"| Job | Step, ms | {' | '.join(columns)} | First, and points from the best |\n{'|---' * (len(columns) + 3)}|"
    )
    errors = {setting: [] for setting in ESTIMATED}
    for name in names:
        offered, measured, plain_ms = judge(name, root)
        for setting, found in errors.items():
            # One that isn't offered is right if it gains nothing.
            found.append(
                abs(offered[setting]["saving"] - measured[setting]) if setting in offered else max(measured[setting], 0)
            )
        first = next(iter(offered), None)
        behind = (
            f"{100 * (max(0, *measured.values()) - measured.get(first, 0)):.0f}" if first in (*measured, None) else "?"
        )
        cells = [cell(offered.get(setting), measured.get(setting)) for setting in columns]
        print(f"| `{name}` | {plain_ms:.1f} | {' | '.join(cells)} | {first or 'none'}, {behind} |")
    print(
        "",
        *(
            f"{key}: median {100 * np.median(each):.1f} points, worst {100 * max(each):.1f}"
            for key, each in errors.items()
        ),
        "",
        sep="\n",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--compile", action="store_true", help="time torch.compile too, which takes minutes a job")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    root = arguments.keep or Path(tempfile.mkdtemp())
    for name in arguments.names:
        if not (root / f"{name}.json").exists():
            measure(name, root, compiled=arguments.compile)
    for held_out in (False, True):
        if names := [name for name in arguments.names if (name in HELD_OUT) == held_out]:
            print_table(names, root)


if __name__ == "__main__":
    main()
