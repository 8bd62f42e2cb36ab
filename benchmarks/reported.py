"""What StallWatch says of each job in `reported_jobs.py`, under the right answer and what its fix gains.

python benchmarks/reported.py [NAME...]
"""

import argparse
import logging
import tempfile
import warnings

import torch
from reported_jobs import WORKLOADS
from workloads import Stopwatch, build

from lit_stallwatch import StallWatch

SMALL = not torch.cuda.is_available()
SHOWN_FINDINGS = 3


class RunStopwatch(Stopwatch):
    """From the second step to the end, with any validation."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 1:
            self.start = self.drained_time()

    def on_train_end(self, trainer, module):
        self.seconds = self.drained_time() - self.start


def run(name, callback, *, fixed=False):
    build(name, fixed, SMALL, WORKLOADS, callbacks=[callback]).run()
    return callback


def show(name):
    with tempfile.TemporaryDirectory() as folder:
        findings = run(name, StallWatch(dirpath=folder)).report().to_dict()["findings"]
    slow_s, fixed_s = (run(name, RunStopwatch(), fixed=fixed).seconds for fixed in (False, True))
    print(f"\n{name}: {WORKLOADS[name].__doc__}\n  Its fix saves {1 - fixed_s / slow_s:.0%} of the run.")
    for each in findings[:SHOWN_FINDINGS]:
        saving = "" if each["saving"] is None else f", {each['saving']:.0%}"
        lines = [f"{each['severity']}: {each['title']}{saving}", *(site["text"] for site in each["sites"][:1])]
        print(" ", "\n    ".join(filter(None, [*lines, each["fix"]])), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS)[: 4 if SMALL else None])
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name in names:
        show(name)
