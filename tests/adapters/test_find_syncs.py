import pytest
import sync_cases
import torch
from jobs import python
from syncs import BLOCKS, skip_unless_it_syncs
from torch import nn

from lit_stallwatch import allow_syncs, find_syncs
from lit_stallwatch._torch.versions import assigns_scalars_on_device

# These call CUDA itself, or depend on whether memory is pinned.
UNDECIDABLE = {
    "device_synchronize",
    "stream_synchronize",
    "event_synchronize",
    "empty_cache",
    "to_device_big_pageable_non_blocking",
    "copy_to_pageable_non_blocking",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def found_in(name):
    tensors = sync_cases.Tensors("cpu")
    with find_syncs([value for key, value in vars(tensors).items() if not key.startswith(("host", "pinned"))]) as found:
        sync_cases.CASES[name](tensors)
    return found.sites


@pytest.mark.no_gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_simulation_agrees_with_a_real_gpu(mode):
    with mode():
        found = {name: [site.file for site in found_in(name)] for name in BLOCKS.keys() - UNDECIDABLE}

    assert found == {name: [sync_cases.__file__] * BLOCKS[name] for name in found}


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "advice"),
    {
        "item": "Keep the tensor",
        "float": "Keep the tensor",
        "if_tensor": "torch.where",
        "f_string": "Print less often",
        "str": "Print less often",
        "tolist": "convert them at the end",
        "cpu": "non_blocking",
        "python_max": "torch.maximum",
        "slice_by_tensor": "mask instead of slicing",
        "allclose": "isclose",
        "nonzero": "nonzero_static",
        "mask_index": "zero the inputs",
        "unique": "table of fixed size",
        "bincount": "scatter_add_",
        "histc_auto_range": "min and max",
        "repeat_interleave": "output_size",
        "one_hot_auto_classes": "num_classes=",
        "linalg_inv": "inv_ex",
        "normal_distribution": "validate_args=False",
        "to_device_pageable": "non_blocking=True",
        "tensor_from_number": "torch.full",
        "index_by_list": "index a GPU tensor",
        "assign_number_to_element": ".fill_(",
    }.items(),
)
def test_the_fix_suits_the_operation(name, advice):
    skip_unless_it_syncs(name)
    (site,) = found_in(name)

    assert advice in f"{site.fix} {site.replacement} {site.example}"


@pytest.mark.parametrize(
    ("code", "syncs_before_2_15", "syncs_since"),
    [
        ("x[0] = 1.0", False, False),
        ("x[mask] = 1.0", False, False),
        ("x[0, 0] = 1.0", True, False),
        ("x[ids] = 1.0", True, False),
        ("x[ids, ids] = 1", True, False),
        ("x[index] = 1.0", True, False),
        ("x[index, 0] = scalar", True, False),
        ("x[index] = x[0] + 1", True, True),
        ("x[:index] = 1.0", True, True),
        ("x[[0, 1]] = 1.0", True, True),
        ("x[host_ids] = 1.0", True, True),
        ("x[mask, ids] = 1.0", True, True),
        ("x[mask] = scalar", True, True),
        ("x[0, 0] = host_scalar", True, True),
    ],
)
def test_an_assignment_syncs_as_it_does_in_this_torch(code, syncs_before_2_15, syncs_since):
    values = {"x": [[1.0] * 3] * 3, "ids": [0, 1], "index": 1, "scalar": 2.0, "mask": [True, True, False]}
    tensors = {name: torch.tensor(value, device=DEVICE) for name, value in values.items()}
    on_host = {"host_ids": torch.tensor([0, 1]), "host_scalar": torch.tensor(2.0)}

    with find_syncs(tensors) as found:
        exec(code, tensors | on_host)

    assert bool(found.sites) == (syncs_since if assigns_scalars_on_device() else syncs_before_2_15)


def test_a_whole_training_step_is_silent_until_it_reads_the_loss():
    model, batch = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(DEVICE), torch.ones(3, 4, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())

    with find_syncs(on_device=[model, batch]) as found:
        for _ in range(2):
            loss = model(batch).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert not found.sites, found
        with allow_syncs():
            loss.item()
        loss.tolist()

    assert [(site.file, site.text) for site in found.sites] == [(__file__, "loss.tolist()")]


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_compiled_code_is_still_compiled_afterwards():
    calls = []
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: lambda x: calls.append(1) or graph(x), fullgraph=True
    )
    x = torch.ones(2, device=DEVICE)

    with find_syncs([x]):
        compiled(x)
    compiled(x)

    assert calls == [1]


def test_allow_syncs_breaks_no_graph():
    def step(x):
        with allow_syncs():
            return x + 1

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)) == 2


def test_the_marker_and_the_fixture(pytester):
    pytester.makeini("[pytest]\nstallwatch_allow =\n    test_guard.py::listed")
    pytester.makepyfile(
        test_guard=f"""
        import pytest, torch
        model = torch.nn.Linear(2, 2).to({DEVICE!r})
        x = torch.ones(2, device={DEVICE!r})

        def listed():
            return model(x).tolist()

        @pytest.mark.no_syncs
        def test_marked():
            total = model(x).sum().item()

        @pytest.mark.no_syncs
        def test_clean():
            model(x).sum().backward()
            listed()

        def test_fixture(no_syncs):
            with no_syncs(on_device=[x]):
                x[x > 0]
        """
    )

    result = pytester.runpytest_inprocess("-p", "no:xdist")

    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["test_guard.py:10: aten::item", "*+ total = model(x).sum().detach().double()", "*Fix: Keep the tensor*"]
    )


def test_the_plugin_imports_nothing_heavy(pytester):
    pytester.makepyfile(
        "import sys\ndef test_it(no_syncs): assert not {'torch', 'numpy', 'msgspec'} & set(sys.modules)"
    )

    ours_alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", "-q", "-p", "stallwatch", cwd=pytester.path, env=ours_alone)

    assert done.returncode == 0, done.stdout
