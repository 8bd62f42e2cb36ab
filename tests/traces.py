"""Made-up traces whose answers can be worked out on paper. Times are in milliseconds."""

import json
from collections import defaultdict
from pathlib import Path

from lit_stallwatch import analyze

CALL_MS = 0.005


class Recorder:
    """Plays a host and a GPU, and writes down what the profiler would."""

    def __init__(self, rank=None):
        self.events, self.now, self.free, self.rank = [], 1.0, defaultdict(float), rank

    def span(self, category, name, start, ms, lane=1, process=0, **args):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": process,
                "tid": lane,
                "ts": start * 1e3,
                "dur": ms * 1e3,
                "args": args,
            }
        )

    def call(self, name, until=0.0, ms=CALL_MS):
        link, start = len(self.events), self.now
        self.now = max(self.now + ms, until)
        self.span("cuda_runtime", name, start, self.now - start, correlation=link)
        return link

    def host(self, ms):
        self.now += ms

    def fetch(self, ms, kind="_SingleProcessDataLoaderIter"):
        self.span("user_annotation", f"enumerate(DataLoader)#{kind}.__next__", self.now, ms)
        self.now += ms

    def work(self, link, ms, name="gemm", category="kernel", stream=7, **args):
        start = max(self.now, self.free[stream])
        self.free[stream] = start + ms
        self.span(category, name, start, ms, stream, correlation=link, **args)

    def launch(self, ms, op="aten::mm", **options):
        start = self.now
        self.work(self.call("cudaLaunchKernel"), ms, **options)
        self.span("cpu_op", op, start, self.now - start)

    def wait_stream(self, waiter, other):
        self.call("cudaEventRecord")
        self.call("cudaStreamWaitEvent")
        self.free[waiter] = max(self.free[waiter], self.free[other])

    def item(self, op="aten::item"):
        start = self.now
        self.work(self.call("cudaMemcpyAsync"), 0.002, "Memcpy DtoH (Device -> Pinned)", "gpu_memcpy", bytes=4)
        self.call("cudaStreamSynchronize", until=self.free[7])
        self.span("cpu_op", op, start, self.now - start)

    def steps(self, step, count=5):
        for number in range(count):
            start = self.now
            step(self, number)
            self.span("user_annotation", f"ProfilerStep#{number}", start, self.now - start)
        return self

    def save(self, path="trace.json"):
        ranks = {} if self.rank is None else {"distributedInfo": {"rank": self.rank, "world_size": 2}}
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(json.dumps({**ranks, "traceEvents": self.events}, indent=1))
        return Path(path)


def report_of(step, count=5, **options):
    return analyze(Recorder().steps(step, count).save(), **options).to_dict()


def synced_step(job, _):
    """A 10 ms fetch, 30 ms of kernels and a read-back: 40 ms, which would be 30 without the read-back."""
    job.fetch(10)
    for _ in range(3):
        job.launch(10)
    job.item()
