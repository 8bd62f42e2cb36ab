"""`tune` spends no time on a layout that its rehearsal would refuse, and refuses none that would work."""

import pytest
from projects import advising, project_of, setup_of

from lit_stallwatch._fixes import fix_named
from lit_stallwatch._model.report import Results


@pytest.mark.parametrize(("framework", "is_tried"), [(None, True), ("lightning", True), ("transformers", False)])
def test_it_is_not_tried_under_a_trainer_that_saves_with_safetensors(framework, is_tried):
    fix, results = fix_named("channels_last"), Results(findings=[advising("channels_last")])

    assert fix.may_help(setup_of("pass", framework, on_gpu=True, operators={"aten::conv2d"})) == is_tried
    assert bool(list(fix.findings_to_try(results, project_of("pass", framework=framework)))) == is_tried


@pytest.mark.parametrize(
    ("line", "is_strict"),
    [
        ("safetensors.torch.load_file(path); torch.save(weights, path)", False),
        ("safetensors.torch.save_file({name: each.contiguous() for name, each in weights}, path)", False),
        ("safetensors.torch.save_file(weights, path)", True),
        ("file.write(safetensors.torch.save(weights))", True),
        ("from safetensors.torch import load_file; image.save(path); save(model)", False),
        ("from safetensors.torch import save_file as keep", True),
        ("from safetensors.torch import save\nfile.write(save(weights))", True),
        ("import safetensors.torch as st\nfile.write(st.save(weights))", True),
        ("keep = safetensors.torch.save_file if is_safe else torch.save", True),
    ],
)
def test_only_saving_with_safetensors_stands_in_its_way(line, is_strict):
    assert bool(project_of(f"import safetensors.torch\n{line}").sources.strict_safetensors_save()) == is_strict
