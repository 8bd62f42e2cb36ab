"""Completes sampled lines in the training process: whose they are, what they say, and where transforms are built."""

from msgspec.structs import replace

from lit_stallwatch._model.samples import Line, Samples, Transform
from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.source_search import find_calls


def completed(samples: Samples, sites: CallSites, known: dict[Transform, Line | None]) -> Samples:
    """`known` keeps the lines of transforms from one call to the next."""
    transforms = {stack.transform for stack in samples.stacks if stack.transform}
    known.update({each: _built_at(each, sites) for each in transforms if each not in known})
    built_at = {each.name: line for each in transforms if (line := known[each])}
    return replace(samples, lines=list(map(sites.complete, samples.lines)), built_at=built_at)


def _built_at(transform: Transform, sites: CallSites) -> Line | None:
    """The one call of that name in the user's code whose neighbours best match the pipeline. A tie gives None."""
    scored = [
        (sum(1 if name in transform.pipeline else -1 for name in neighbours), line)
        for line, neighbours in find_calls(transform.name, sites)
    ]
    best = [line for score, line in scored if score == max(score for score, _ in scored)]
    return best[0] if len(best) == 1 else None
