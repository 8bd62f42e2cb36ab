"""Small jobs in which a naive CUDA graph would train something else, and healthy ones beside them.

Each is a class with a `forward`. `LATE` is the step from which some of them change.
"""

import contextvars
import dataclasses
import datetime
import os
import random
import sys
import threading
import time
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, LATE = 16, 60
SCALE = 1.0
JOBS = {}


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


class Plain(nn.Module):
    why = None  # a part of what the log says, if the whole can't always be replayed
    needs_gpu = False  # for that to show
    replays = True  # it, or else a part of it, is replayed in the last steps
    every = 1  # steps for each update

    def __init_subclass__(cls):
        JOBS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.first, self.second = block(), block()

    def forward(self, x):
        return self.second(self.middle(self.first(x)))

    def middle(self, x):
        return x

    def loss(self, x, step):
        return (self(x) - x.flip(1)).square().mean()


class Healthy(Plain):
    pass


class Accumulation(Plain):
    every = 3


class BatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.first.append(nn.BatchNorm1d(WIDTH))


class Dropout(Plain):
    needs_gpu = True

    def middle(self, x):
        return nn.functional.dropout(x, 0.3) + 0.1 * torch.randn_like(x)


class Autocast(Plain):
    def loss(self, x, step):
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda and step % 40 < 30):
            return self(x).float().square().mean()


class TwoCallsBeforeOneBackward(BatchNorm):
    def loss(self, x, step):
        return (self(x) - 2 * self(x.flip(0) + 1)).square().mean()


class FedItsOwnOutput(Plain):
    def loss(self, x, step):
        return self(self(x)).square().mean()


class AttributeOnASchedule(Plain):
    temperature = 1.0

    def middle(self, x):
        return x / self.temperature

    def loss(self, x, step):
        if step >= LATE:
            self.temperature = 1.0 + step // 50
        return super().loss(x, step)


class AttributeThatChangesInEachStep(AttributeOnASchedule):
    why = "keep changing"

    def loss(self, x, step):
        self.temperature = 1 + step / 50
        return Plain.loss(self, x, step)


class ConfigOnASchedule(Plain):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(weights={"scale": [1.0]}, host=torch.ones(()), array=np.ones(1))

    def middle(self, x):
        return x * self.config.weights["scale"][0] * self.config.host * float(self.config.array[0])

    def loss(self, x, step):
        self.config.weights["scale"][0] = 0.5 if step >= LATE else 1.0
        self.config.host.fill_(2.0 if step >= LATE + 10 else 1.0)
        self.config.array[0] = 0.25 if step >= LATE + 20 else 1.0
        return super().loss(x, step)

    needs_gpu = True  # on a CPU, the host's tensor is on the device


class GlobalAndClosureOnASchedule(Plain):
    def __init__(self):
        super().__init__()
        shift = 0.0

        def set_shift(value):
            nonlocal shift
            shift = value

        self.middle, self.set_shift = lambda x: x * SCALE + shift, set_shift

    def loss(self, x, step):
        globals()["SCALE"] = 3.0 if step >= LATE else 1.0
        self.set_shift(1.0 if step >= LATE + 10 else 0.0)
        return super().loss(x, step)


class LayerDrop(Plain):
    why = "random numbers on the host"

    def middle(self, x):
        return x if random.random() < 0.5 else -x


class LayerDropThatStartsLate(Plain):
    why = "random numbers on the host"
    rate = 0.0

    def middle(self, x):
        return -x if self.rate and np.random.rand() < self.rate else x

    def loss(self, x, step):
        self.rate = 0.5 if step >= LATE else 0.0
        return super().loss(x, step)


class OwnGenerator(Plain):
    why = "can draw from a Generator"

    def __init__(self):
        super().__init__()
        self.numbers = np.random.default_rng(0)

    def middle(self, x):
        return x * self.numbers.uniform(0.5, 1)


class ReadsTheClock(Plain):
    why = "calls time()"

    def middle(self, x):
        return x if time.time() else -x


class Counter(Plain):
    why = "changes a Python value"
    calls = 0

    def middle(self, x):
        self.calls += 1
        return x / (1 + self.calls // 50)


class StoresAResult(Plain):
    why = "stores a tensor"

    def middle(self, x):
        self.penalty = x.abs().mean()
        return x

    def loss(self, x, step):
        return super().loss(x, step) + self.penalty


class ChangesItsInput(Plain):
    why = "changes what it is given"

    def forward(self, x):
        return super().forward(x.mul_(2))


class ReadsAValue(Plain):
    why = "waits for the GPU"

    def middle(self, x):
        return x if x.sum().item() > 0 else -x


class MakesATensorFromData(Plain):
    why, needs_gpu = "copies between", True

    def middle(self, x):
        return x * torch.tensor([0.5], device=x.device)


class WaitsInAWayThatOnlyCudaSees(Dropout):
    why = "fails in a capture"

    def middle(self, x):
        torch.cuda.current_stream().query()
        return super().middle(x)


class WaitsInItsBackwardPass(Plain):
    def middle(self, x):
        return x * x.sigmoid().prod(1, keepdim=True)


class GradientPenalty(Dropout):
    why, replays, start = "differentiated twice", False, 0

    def __init__(self):
        super().__init__()
        self.second[0] = nn.utils.parametrizations.spectral_norm(self.second[0])
        self.first.append(nn.BatchNorm1d(WIDTH))

    def loss(self, x, step):
        output = self(x.requires_grad_())
        if step < self.start:
            return output.square().mean()
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output.square().mean() + slope.square().mean()


class GradientPenaltyThatStartsLate(GradientPenalty):
    start = LATE


class BackwardTwice(Plain):
    def loss(self, x, step):
        (output := self(x)).sum().backward(retain_graph=True)
        return output.square().mean()


class BackwardAgainAfterAnotherCall(Dropout):
    why, replays = "again after a later call", False

    def loss(self, x, step):
        (output := self(x)).mean().backward(retain_graph=True)
        return output.square().mean() + self(x + 1).square().mean()


class OutputThatIsNotAlwaysUsed(Plain):
    def forward(self, x, scale=1):
        return {"main": self.first(x) * scale, "extra": (self.second(x), x.argmax(1)), "name": "text"}

    def loss(self, x, step):
        outputs = self(x, scale=2)
        return outputs["main"].square().mean() + (outputs["extra"][0].mean() if step % 5 == 0 else 0)


class KeepsItsOutputs(Plain):
    def loss(self, x, step):
        earlier, self.kept = getattr(self, "kept", x), (output := self(x)).detach()
        return (output - earlier).square().mean()


class FrozenAndReplacedLater(Plain):
    def loss(self, x, step):
        self.first.requires_grad_(not LATE <= step < LATE + 15)
        if step == LATE + 20:
            self.second[0].weight.data = self.second[0].weight.data * 0.5
        if step == LATE + 30:
            self.second[1] = nn.ReLU()
        return super().loss(x, step)


class HookThatComesLate(Plain):
    why = "has a hook"

    def loss(self, x, step):
        if step == LATE:
            self.first[0].register_forward_hook(lambda module, given, output: output * 2)
            self.second[0].weight.register_hook(lambda gradient: -gradient)
        return super().loss(x, step)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -SCALE * gradient)


class BackwardInPython(Plain):
    why = "written in Python"

    def middle(self, x):
        return Reversal.apply(x)

    def loss(self, x, step):
        globals()["SCALE"] = step / 100
        return super().loss(x, step)


class Checkpointed(Dropout):
    replays = False

    def loss(self, x, step):
        return checkpoint(self, x, use_reentrant=False).square().mean()


class AFewSizes(Plain):
    def loss(self, x, step):
        return super().loss(x[: 4 + step % 3], step)


class EverNewSizes(Plain):
    why, replays = "other sizes", False

    def loss(self, x, step):
        return super().loss(x.repeat(1 + step, 1), step)


class Recurrent(Plain):
    needs_gpu = True

    def __init__(self):
        super().__init__()
        self.first, self.words = nn.LSTM(WIDTH, WIDTH, 2), nn.Embedding(WIDTH, WIDTH)
        self.second[2].weight = self.words.weight

    def forward(self, x):
        return self.second(self.first(self.words(x.argsort(1)))[0]).mean(1)


class Attention(Plain):
    needs_gpu = True

    def __init__(self):
        super().__init__()
        self.first = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.1)


class OutputsMadeFromEachOther(Plain):
    def forward(self, x):
        mean, spread = (hidden := self.first(x)).mul(2).chunk(2, 1)
        output = self.second(torch.cat([mean, spread.exp()], 1) + hidden)
        return (output - x).square().mean() + spread.mean(), output, hidden, mean, spread, output

    def loss(self, x, step):
        loss, output, hidden, mean, _, same = self(x)
        assert same is output
        loss /= 2
        return loss + mean.square().mean() + self.more(loss, output, hidden, step >= LATE)

    def more(self, loss, output, hidden, is_late):
        return 0


class HookOnAnOutputThatAnotherIsMadeFrom(OutputsMadeFromEachOther):
    why = "another of its outputs"

    def more(self, loss, output, hidden, is_late):
        if is_late:
            hidden.register_hook(lambda gradient: -gradient)
        return hidden.mean()


class HookOnAnOutputBetweenTwoOthers(HookOnAnOutputThatAnotherIsMadeFrom):
    def more(self, loss, output, hidden, is_late):
        return super().more(loss, hidden, output, is_late)


class RetainsAnOutputsGradient(HookOnAnOutputThatAnotherIsMadeFrom):
    def more(self, loss, output, hidden, is_late):
        if not is_late:
            return 0
        hidden.retain_grad()
        loss.backward(retain_graph=True)
        return (hidden * hidden.grad.clone()).sum()


class DifferentiatesOneOutputByAnother(HookOnAnOutputThatAnotherIsMadeFrom):
    twice = False

    def more(self, loss, output, hidden, is_late):
        if not is_late:
            return 0
        (gradient,) = torch.autograd.grad(loss + hidden.mean(), hidden, retain_graph=True, create_graph=self.twice)
        return (hidden * gradient).sum()


class PenalisesOneOutputsGradientByAnother(DifferentiatesOneOutputByAnother):
    why, twice, replays = "twice", True, False


class ReturnsAViewOfAnOutput(Plain):
    why = "a view of another"

    def forward(self, x):
        return (output := super().forward(x)), output[:, 0]

    def loss(self, x, step):
        output, column = self(x)
        output += 1
        return column.square().mean()


class HookOnAHeadThatIsNotUsed(Plain):
    why = "only some of its outputs"

    def forward(self, x):
        return self.first(x), self.second(x)

    def loss(self, x, step):
        if step == LATE:
            self.second[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return self(x)[0].square().mean()


class DetachesItsLastOutput(Plain):
    def forward(self, x, hidden=None):
        return (self.first(x) + (0 if hidden is None else self.second(hidden.detach()))).tanh()

    def loss(self, x, step):
        self.last = [self(x, *getattr(self, "last", []))]
        return self.last[0].square().mean()


class RebindsItsInput(Plain):
    why = "changes what it is given"

    def forward(self, x):
        x.data = x.data.sign()
        return super().forward(x)


class ClampsItsInputsData(RebindsItsInput):
    def forward(self, x):
        x.data.clamp_(-0.1, 0.1)
        return Plain.forward(self, x)


class HandsOnAnInput(Plain):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x, shift=0):
        return super().forward(x + shift), shift

    def loss(self, x, step):
        output, shift = self(x, given := self.shift + 1)
        assert shift is given
        return output.square().mean() + shift.square().mean()


class ReturnsItsBuffer(Plain):
    why = "memory that it keeps"

    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(WIDTH))

    def forward(self, x):
        return super().forward(x), self.memory

    def loss(self, x, step):
        output, memory = self(x)
        return (output - memory.add_(0.01).clone()).square().mean()


class PrunedLater(ReturnsItsBuffer):
    why = None

    def forward(self, x):
        return Plain.forward(self, x) * (self.memory + 1).sum()

    def loss(self, x, step):
        if step == LATE:
            self.memory.data = self.memory.data[:2]
        return Plain.loss(self, x, step)


class StoresUnderAComputedName(Plain):
    why = "stores a tensor"

    def middle(self, x):
        setattr(self, f"features{x.dim()}", x.detach())
        return x

    def loss(self, x, step):
        return (self(x) - self.features2).square().mean()


class StoresItsInputsShape(Plain):
    def middle(self, x):
        self.shape = x.shape
        return x


class ReadsTheDate(ReadsTheClock):
    why = "calls now()"

    def middle(self, x):
        return x if datetime.datetime.now() else -x


@dataclasses.dataclass
class Slope:
    negative_slope: float = 0.1


def scaled(x):
    return x * scaled.factor


PER_THREAD, IN_CONTEXT, PARENTS = threading.local(), contextvars.ContextVar("scale"), [Slope()]


class ValuesInOddPlaces(Plain):
    """One of them changes every twelve steps."""

    def __init__(self):
        super().__init__()
        self.parent, self.slope = weakref.ref(PARENTS[0]), Slope()

    def middle(self, x):
        x = scaled(x) * self.parent().scale * PER_THREAD.scale * IN_CONTEXT.get() * self.first[0].weight.bits
        return nn.functional.leaky_relu(x, **dataclasses.asdict(self.slope))

    def loss(self, x, step):
        values = [1.5 if step > 20 + 12 * place else 1.0 for place in range(6)]
        PARENTS[0].scale, PER_THREAD.scale, scaled.factor, self.first[0].weight.bits = values[:4]
        self.slope.negative_slope = values[4]
        IN_CONTEXT.set(values[5])
        return super().loss(x, step)


class ValuesFromOutside(Plain):
    def middle(self, x):
        from schedule_of_hazards import factor

        return x * factor * float(os.getenv("STALLWATCH_TEST_FACTOR"))

    def loss(self, x, step):
        sys.modules.setdefault("schedule_of_hazards", ModuleType("schedule_of_hazards")).factor = 1 + (step > LATE)
        os.environ["STALLWATCH_TEST_FACTOR"] = "2" if step > LATE + 20 else "1"
        return super().loss(x, step)


class FrozenBeforeALatePenalty(Plain):
    why, replays = "differentiated twice", False

    def loss(self, x, step):
        output = self.train()(x.requires_grad_())
        if step < LATE:
            return output.square().mean()
        self.eval().requires_grad_(False)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        self.requires_grad_(True)
        return slope.square().mean()


class CalledOftenBeforeOneBackward(Plain):
    def loss(self, x, step):
        for _ in range(45 if step < 5 else 2):
            x = self(x)
        return x.square().mean()


class UnderADefaultDevice(Plain):
    def loss(self, x, step):
        with torch.device(x.device):
            return super().loss(x, step)
