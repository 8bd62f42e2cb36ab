"""Every edit is pasted and run: the results are the same, and the sync is gone. With a GPU, these run on it."""

import math
import sys

import pytest
import torch
from edited import DEVICE, line_of, pasted, run, same, script, site_at
from syncs import skip_unless_it_syncs

pytestmark = pytest.mark.usefixtures("other_tests_hidden")

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 gives only a sync's line")


def tensors(dtype=torch.float32, nan=False):
    """600 losses of about 0.7, whose sum in half precision would stop growing."""
    losses = (0.7 + torch.arange(600) / 1e4).to(DEVICE, dtype)
    if nan:
        losses[3] = math.nan
    return {"losses": losses, "labels": torch.arange(6, device=DEVICE) % 3, "batch": torch.arange(12.0).reshape(3, 4)}


def check(code, **options):
    """The script's line that ends in `# sync` gets an edit. It sets `result`."""
    source = script(code)
    before, sites = run(source, **tensors(**options))
    site = site_at(sites, source)
    assert (site.example, site.changes) == (None, "nothing"), site.fix

    edited = pasted(source, site)
    after, left = run(edited, **tensors(**options))

    assert same(before["result"], after["result"])
    assert line_of(edited) not in [each.line for each in left]
    return site


@pytest.mark.parametrize("nan", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_sum_is_the_same_to_the_last_bit(dtype, nan):
    code = """
    total = 0.0
    for loss in losses:
        total += loss.item()  # sync
    result = f"{total / len(losses):.12f}"
    """

    assert "\n" not in check(code, dtype=dtype, nan=nan).text


KEPT = {
    "weighted": """
    total = 0
    for loss in losses[:9]:
        total += loss.detach().cpu().item() * len(labels)  # sync
    result = float(total)
    """,
    "float of a tensor with a dimension": """
    total = 0.0
    for loss in losses[:9, None]:
        total = total + float(loss - 1)  # sync
    result = f"{total:.9f}"
    """,
    "moving average": """
    mean = 0.0
    for loss in losses[:9]:
        mean = 0.5 * mean + 0.5 * loss.item()  # sync
    result = float(mean)
    """,
    "over several lines": """
    total = 0.0
    for loss in losses[:9]:
        total += (
            (loss * 2).item()  # sync
            * 3
        )
    result = float(total)
    """,
    "a chain over several lines": """
    total = 0.0
    for loss in losses[:9]:
        total += (
            loss  # sync
            .item()
        )
    result = float(total)
    """,
    "returned, and written as JSON": """
    def train():
        total, größe = 0.0, 9
        for loss in losses[:9]:
            größe = 9; total += loss.item()  # sync
        return total / größe
    result = json.dumps({"loss": train()})
    """,
    "divided in place, after inference mode": """
    total = 0
    with torch.inference_mode():
        for loss in losses[:9]:
            total += loss.item()  # sync
    total /= 4 + 5
    result = round(total, 6)
    """,
    "a count": """
    correct = 0
    for label in labels:
        correct += (labels == label).sum().item()  # sync
    result = f"{correct}/36 {correct / 36}", [correct]
    """,
    "printed now and then": """
    total, result = 0.0, []
    for step, loss in enumerate(losses[:20]):
        total += loss.item()  # sync
        if step % 10 == 9:
            result.append(f"{total / 10:.6f}")
            total = 0.0
    """,
    "a list for NumPy": """
    kept = []
    for loss in losses[:9]:
        kept.append(loss.item())  # sync
    result = np.mean(kept), json.dumps(kept), kept[-1], sum(kept) / len(kept)
    """,
    "a list that is added to": """
    kept = []
    for loss in losses[:9]:
        kept += [loss.item()]  # sync
    result = [float(each) for each in kept]
    """,
    "a list in a dictionary": """
    history = {"loss": [], "rate": []}
    for loss in losses[:9]:
        history["loss"].append(loss.item())  # sync
        history["rate"].append(0.1)
    result = min(history["loss"])
    """,
    "whole numbers that become keys": """
    seen = []
    for label in labels:
        seen.append(label.item())  # sync
    result = dict.fromkeys(seen)
    """,
    "weighted by a setting and a shape": """
    def train(args):
        total = 0.0
        rows, _ = batch.shape
        for loss in losses[:9]:
            total += loss.item() * rows / args.batch_size  # sync
        return total, vars(args)
    result = train(__import__("argparse").Namespace(batch_size=4))
    """,
    "by way of a name": """
    total, kept = 0.0, []
    for loss in losses[:9]:
        value = loss.item()  # sync
        total += value
        kept.append(value)
    result = total, json.dumps(kept)
    """,
    "a list that makes itself": """
    history = __import__("collections").defaultdict(list)
    for loss in losses[:9]:
        history["loss"].append(float(loss.item()))  # sync
    result = np.mean(history["loss"])
    """,
    "an attribute with the name of a method": """
    class Meter:
        def __init__(self):
            self.sum = 0
        def update(self, loss, n=1):
            self.sum += loss.item() * n  # sync
    meter = Meter()
    for loss in losses[:9]:
        meter.update(loss, 3)
    result = meter.sum, batch.sum()
    """,
    "an attribute that another method reads": """
    class Job:
        def __init__(self):
            self.kept = []
        def training_step(self, loss):
            self.kept.append(loss.item())  # sync
        def on_train_end(self):
            return np.array(self.kept).tolist()
    job = Job()
    for loss in losses[:9]:
        job.training_step(loss)
    result = job.on_train_end()
    """,
}


@pytest.mark.parametrize("name", KEPT)
def test_a_value_is_kept_on_the_device(name):
    check(KEPT[name], dtype=torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_is_kept_of_a_parameter_does_not_change_with_it(dtype):
    code = """
    weights, history = torch.nn.Parameter(losses[:3].clone()), []
    for _ in range(4):
        history.append(weights[0].item())  # sync
        with torch.no_grad():
            weights += 1
    result = [float(each) for each in history]
    """

    check(code, dtype=dtype)


def test_a_drop_in_that_reaches_past_another_sync_removes_that_too():
    source = script("""
    def evaluate():
        total, correct = 0.0, 0
        for loss in losses[:9]:
            total += loss.item()  # sync
            correct += (labels > 0).sum().item()
        return total, correct
    result = evaluate()
    """)
    before, sites = run(source, **tensors())

    after, left = run(pasted(source, site_at(sites, source)), **tensors())

    assert same(before["result"], after["result"])
    assert [site.text for site in left] == ["return float(total), int(correct)"]
    assert sites[1].replacement is None
    assert f"at line {line_of(source)} makes this change too" in sites[1].fix


COPIES = {
    "an upload": "result = batch.to(device)  # sync",
    "two uploads": "a, b = batch.to(device), batch[0].to(device=device, dtype=torch.float16)  # sync\nresult = a + b",
    "an upload over several lines": "result = batch.to(  # sync\n    device,  # where\n    torch.float16,\n)",
    "a number": "result = torch.tensor(2.5, device=device)  # sync",
    "a whole number": "result = torch.tensor(-3, device=device)  # sync",
    "a length": "count = len(labels) * 2\nresult = torch.tensor(count, device=device)  # sync",
    "over several lines": "result = torch.tensor(  # sync\n    2,\n    dtype=torch.half,\n    device=device,\n)",
    "too large for its type": "result = torch.tensor(1e6, dtype=torch.half, device=device)  # sync",
    "a leaf": "result = torch.tensor(1.0, device=device, requires_grad=True)  # sync",
    "a NumPy number": "value = np.float64(0.1)\nresult = torch.tensor(value, device=device)  # sync",
    "a list": "value = [1, 2]\nresult = torch.tensor(value, device=device) * 2  # sync",
    "named like Lightning's count": "batch_idx = np.arange(2)\nresult = torch.tensor(batch_idx, device=device)  # sync",
    "bound again by a loop": "y = 0\nfor _, y in [(1, [2, 3])]:\n    result = torch.tensor(y, device=device)  # sync",
    "new_tensor": "result = losses.new_tensor(2)  # sync",
    "an element": "result = losses[:4].clone()\nresult[-1] = 0.5  # sync",
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_no_longer_waits(name):
    if name == "an element" and sys.version_info < (3, 11):
        pytest.skip("Python 3.10 gives only a sync's line")
    if name == "an element":
        skip_unless_it_syncs("assign_number_to_element")
    check(COPIES[name])


STEPS = "for step, loss in enumerate(losses[:4]):\n    "
TOTAL, KEEP = (
    f"total = 0.0\n{STEPS}total += loss.item()  # sync\n",
    f"kept = []\n{STEPS}kept.append(loss.item())  # sync\n",
)
METER = (
    """\
class Meter:
    def __init__(self):
        self.kl = 0.0
    def update(self, loss):
        self.kl += loss.item()  # sync
    @property
    def mean(self):
        return self.kl / 4
meter = Meter()
"""
    + STEPS
    + "meter.update(loss)\n"
)
UNSAFE = {
    "the same attribute on another object": METER + "def objective(out):\n    return out.kl * 2",
    "an object that is saved whole": METER + "json.dumps(meter.__dict__)",
    "a property that is read at each step": METER + "    text = f'{meter.mean:.3f}'",
    "another object's attribute": "drop = torch.nn.Dropout()\n" + STEPS + "drop.p = loss.item()  # sync",
    "a list that a helper empties": KEEP + "def flush(items):\n    items.clear()\nflush(kept)",
    "a list with a second name": KEEP + "runs = {'a': kept}",
    "a running total that is kept": "curve = []\n" + TOTAL + "    curve.append(total)",
    "printed at each step on one rank": "rank = 0\n" + TOTAL + "    if rank == 0:\n        text = f'{total:.3f}'",
    "printed in most steps": TOTAL + "    if step % 10:\n        text = f'{total:.3f}'",
    "printed with its name": TOTAL + "text = f'{total=}'",
    "printed from all the names": TOTAL + "text = '%(total)s' % locals()",
    "weighted by an array": TOTAL.replace("item()", "item() * np.ones(2)"),
    "a helper that also downloads": "def move(x, place):\n    return x.to(place)  # sync\n"
    "move(batch, device)\ndef results():\n    return move(losses, 'cpu').numpy()",
    "a helper with another caller's device": "def move(x, place):\n    return x.to(place)  # sync\n"
    "move(batch, device)\ndef results():\n    return move(losses, batch.device).numpy()",
    "a helper that is also given numbers": "kept = []\ndef note(value):\n    kept.append(float(value))  # sync\n"
    "note(losses[0])\ndef at_the_end():\n    note(0.5)",
    "a helper that also fills a list": "def clear(row):\n    row[0] = 0.5  # sync\n"
    "clear(losses)\ndef at_the_end():\n    clear([1.0])",
    "data that is given by keyword": "result = torch.tensor(data=0.5, device=device)  # sync",
    "a key": STEPS + "label = labels[step].item()  # sync\nresult = {label: 1}",
    "read at each step": "total = 0.0\n" + STEPS + "total += loss.item()  # sync\n    text = f'{total:.3f}'",
    "tested at each step": "total = 0.0\n" + STEPS + "total += loss.item()  # sync\n    if total > 9:\n        break",
    "a list that the steps go through": "kept = []\n"
    + STEPS
    + "kept.append(loss.item())  # sync\n    if step % 2:\n        mean = np.mean(kept)",
    "a sum into an array": "total = np.zeros(1)\n" + STEPS + "total += loss.item()  # sync",
    "a dictionary that is saved": "log = {'loss': []}\n"
    + STEPS
    + "log['loss'].append(loss.item())  # sync\njson.dumps(log)",
    "a list that is used further up": "kept = []\ndef save():\n    return json.dumps(kept)\n"
    + STEPS
    + "kept.append(loss.item())  # sync",
    "an argument": "print(math.exp(losses[0].item()))  # sync",
    "the wait for a download": "total = 0.0\n"
    + STEPS
    + "copy = labels.to('cpu', non_blocking=True)\n    total += loss.item()  # sync",
    "a download": "result = losses.to('cpu')  # sync",
    "a download to a variable": "cpu = torch.device('cpu')\nresult = losses.to(cpu)  # sync",
    "a download to a tensor's device": "result = losses.to(batch.device)  # sync",
    "an upload and a download": "result = (batch.to(device) * 2).to(batch.device).numpy()  # sync",
    "a pinned buffer": "buffer = torch.empty(3, 4, pin_memory=device.type == 'cuda')\n"
    "result = buffer.copy_(batch).to(device)  # sync",
    "an index that is a list": "rows = [0, 2]\nlosses[rows] = 1.0  # sync",
}


@pytest.mark.parametrize("name", UNSAFE)
def test_no_edit_where_the_code_does_not_show_it_to_be_safe(name):
    if name == "a helper that also fills a list":
        skip_unless_it_syncs("assign_number_to_element")
    source = script(UNSAFE[name])

    site = site_at(run(source, **tensors())[1], source)

    assert (site.replacement, site.text) == (None, source.splitlines()[site.line - 1].strip())
    assert site.example


@needs_columns
def test_a_line_with_an_upload_and_a_download_gets_the_words_for_both():
    source = script(UNSAFE["an upload and a download"])

    fix = site_at(run(source, **tensors())[1], source).fix

    assert "never from it" in fix
    assert "before it has arrived" in fix
