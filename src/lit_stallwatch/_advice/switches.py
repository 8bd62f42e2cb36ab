"""What to do about each setting. tests/fixes/test_setting_edits.py runs every example and every kind of edit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._model.edit import apply_edits
from lit_stallwatch._model.report import Site
from lit_stallwatch._model.settings import MAKES_A_SETTING, keep_fused
from lit_stallwatch._words import file_name

if TYPE_CHECKING:  # LibCST is slow to import, so it is imported on first use
    from lit_stallwatch._source.callers import Callers
    from lit_stallwatch._source.tree import Tree

_MOST_LINES = 3  # a choice: more lines than this that might have made a setting say nothing of which did
# What may load an optimizer's state: torch, Lightning and its CLI, Fabric, Accelerate, DeepSpeed and the Trainer.
_RESUMES = re.compile(
    r"(?<!model\.)(?<!net\.)(?<!module\.)load_state_dict|set_(optimizer_)?state_dict|ckpt_path|LightningCLI|resume"
    r"|load_state\(|load_checkpoint|[Ff]abric\.load\(|\.(fit|train)\([^()]*\*\*|[Tt]rainer\.train\([^)]"
)
_AUTOCAST = 'with torch.autocast("cuda", dtype=torch.{}):\n    loss = loss_of(model(inputs), targets)\n'
# By the framework, and by whether the GPU has bfloat16.
MIXED_PRECISION = {
    (None, True): _AUTOCAST.format("bfloat16") + "loss.backward()\noptimizer.step()",
    (None, False): 'scaler = torch.amp.GradScaler("cuda")\n# in each step:\n'
    + _AUTOCAST.format("float16")
    + "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()",
    ("lightning", True): 'Trainer(precision="bf16-mixed")',
    ("lightning", False): 'Trainer(precision="16-mixed")',
    ("transformers", True): "TrainingArguments(output_dir, bf16=True)",
    ("transformers", False): "TrainingArguments(output_dir, fp16=True)",
}
FOR_TRANSFORMERS = {
    "tf32": "TrainingArguments(output_dir, tf32=True)",
    "compile": "TrainingArguments(output_dir, torch_compile=True)",
    "fused_optimizer": 'TrainingArguments(output_dir, optim="adamw_torch_fused")',
    "cuda_graphs": 'TrainingArguments(output_dir, torch_compile_mode="reduce-overhead")',
}

_FOR_TORCHS_MODULES = (
    "Before torch 2.14, .compile() skips torch's own modules, such as nn.Sequential: for those, call what "
    "torch.compile(model) returns."
)

# `what` names the setting.
ADVICE = {
    "anomaly_mode": Advice("anomaly detection", "Switch it off, except while you look for a NaN.", "nothing"),
    "launch_blocking": Advice(
        "CUDA_LAUNCH_BLOCKING", "Start the job without CUDA_LAUNCH_BLOCKING=1, except while you debug.", "nothing"
    ),
    "cudnn_benchmark": Advice(
        "cudnn.benchmark",
        "Switch cudnn.benchmark off, as the inputs keep changing size. Or keep it, and pad them to a few sizes.",
        "numerics",
    ),
    "grad_in_eval": Advice(
        "recording gradients",
        "Evaluate under torch.no_grad(), unless you use these gradients.",
        "numerics",
        "with torch.no_grad():\n    outputs = model(inputs)",
    ),
    "unused_gpu": Advice(
        "the GPU",
        'Move the model and each batch to the GPU: accelerator="gpu" for a Trainer, or .to("cuda") in your own loop.',
        "numerics",
    ),
    "threads": Advice("torch's threads", "Call torch.set_num_threads({}) before training.", "numerics"),
    "tf32": Advice(
        "TF32 matrix products",
        "Let float32 products use TF32, which rounds their inputs to 10 bits of mantissa.",
        "numerics",
        'torch.set_float32_matmul_precision("high")',
        condition="Leave it out if the job needs full precision.",
    ),
    "mixed_precision": Advice(
        "mixed precision",
        "Run the forward pass in half precision, with the weights kept in float32. Check that the loss still falls "
        "as it did.",
        "numerics",
        condition="Autocast refuses BCELoss, and NumPy needs an output's .float().",
    ),
    "channels_last": Advice(
        "the channels_last layout",
        "Keep images with their channels last, as the GPU's convolutions need them.",
        "numerics",
        "model.to(memory_format=torch.channels_last)",
        condition="Weights and convolutions' outputs are then not contiguous: a .view() of one must become .reshape(), "
        "and safetensors' save_file raises unless it is given each weight's .contiguous().",
    ),
    "fused_optimizer": Advice(
        "a fused optimizer",
        "Give the optimizer fused=True, so that one kernel updates each weight.",
        "numerics",
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)",
        condition="It needs dense, real weights, and no foreach=.",
    ),
    "attention": Advice(
        "a fused attention kernel",
        "Have one kernel compute the attention, without storing its scores.",
        "numerics",
        "mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)",
        condition="It scales the scores itself, and doesn't return their weights. For a Hugging Face model, load it "
        'with attn_implementation="sdpa".',
    ),
    "deterministic": Advice(
        "leaving deterministic algorithms",
        "Switch deterministic algorithms off, unless two runs must agree to the last bit.",
        "numerics",
    ),
    "compile": Advice(
        "compiling with torch.compile",
        "Compile the module that your step calls, which joins its small operators. The first steps can take minutes.",
        "numerics",
        "model.compile()",
        condition=_FOR_TORCHS_MODULES,
    ),
    "batch_size": Advice("a larger batch", "Try a larger batch.", "training"),
}
WITH_CUDA_GRAPHS = Advice(
    "compiling with CUDA graphs",
    "Compile the module that your step calls with CUDA graphs, which launch all its kernels at once. The first steps "
    "can take minutes.",
    "numerics",
    'model.compile(mode="reduce-overhead")',
    condition="The inputs must keep their sizes. The next call overwrites outputs and gradients, so clone any output "
    f"that you keep, and don't accumulate gradients. {_FOR_TORCHS_MODULES}",
)
FUSED_AGAIN = Advice(
    "staying fused after a resume",
    "Have the optimizer keep fused=True when it loads a checkpoint. Add the hook before that is loaded.",
    "numerics",
    keep_fused("optimizer"),
)
_WHEN_RESUMING = "Loading an older checkpoint undoes it, and then raises with a GradScaler"


@dataclass(frozen=True, slots=True)
class Script:
    """The user's files, and what the run has shown of them."""

    files: dict[str, str] = field(default_factory=dict)
    ran: dict[str, set[int]] = field(default_factory=dict)  # the lines that were seen to run, by file
    framework: str | None = None
    optimizer: str = ""
    bfloat16: bool = True  # the GPU has it
    optimizers: int = 1  # of that class, which were seen to step
    has_all_files: bool = True
    has_resumed: bool = False  # or its Trainer will, whatever the source says

    @property
    def may_resume(self) -> bool:
        return self.has_resumed or not self.has_all_files or bool(self.line_with(_RESUMES))

    def line_with(self, pattern: str | re.Pattern[str]) -> str | None:
        """The first line outside a comment that has the pattern, such as "train.py:12"."""
        for file, text in self.files.items():
            for match in re.finditer(pattern, text):
                before = text[: match.start()].split("\n")
                if not re.match(r"[^'\"]*#", before[-1]):
                    return f"{file_name(file)}:{len(before)}"
        return None

    def output_to_numpy(self) -> tuple[str, int] | None:
        from lit_stallwatch._source.numpy_reads import MAY_CONVERT, first_output_to_numpy

        found = ((file, tree, first_output_to_numpy(tree, self._callers())) for file, tree in self._trees(MAY_CONVERT))
        return next(((file, tree.start(call)[0]) for file, tree, call in found if call), None)

    def may_keep_outputs(self) -> bool:
        from lit_stallwatch._source.kept_outputs import keeps_an_output

        trees = self._trees(re.compile(r"\.(append|extend)\("))
        return bool(self.line_with(r"\.predict\(")) or any(keeps_an_output(tree, "model") for _, tree in trees)

    def sites(self, subject: str, advice: Advice, *, is_safe: bool = True) -> list[Site]:
        """The lines that make the setting, or the one where it would go. Unless it `is_safe`, they get no edit."""
        from lit_stallwatch._source import switches

        may_resume = self.may_resume
        trees = list(self._trees(MAKES_A_SETTING)) or list(islice(self._trees(re.compile("import torch")), 1))
        found = [
            (file, tree, each)
            for file, tree in trees
            for each in switches.find(
                tree,
                subject,
                self.framework,
                bfloat16=self.bfloat16,
                optimizer=self.optimizer,
                may_resume=may_resume,
            )
        ]
        # A line that other code shares is safe only if each of its uses was seen, as a second model's optimizer may be.
        seen_uses = self.optimizers if len(found) == 1 else 1
        imports = [each for each in found if each[2].is_new_line]
        # A line for TF32 can follow any one file's imports, but only if no other line would undo it.
        found = switches.likeliest([each for each in found if each not in imports], self.ran) or imports[:1]
        # Only a switch that is on may be switched off at several lines.
        is_sure = is_safe and (len(found) == 1 or subject == "deterministic")
        sites = []
        for file, tree, (node, edit, _) in found if len(found) <= _MOST_LINES else ():
            first, last = tree.start(node)[0], tree.end(node)[0]
            is_shared = (
                subject == "fused_optimizer"
                and switches.count_uses(tree, node, self.optimizer, self._callers()) > seen_uses
            )
            lines, edit = tree.lines[first - 1 : last], edit if is_sure and not is_shared else None
            sites.append(
                Site(
                    file=file,
                    line=first,
                    text="\n".join(lines).strip(),
                    fix=advice.fix if edit else advice.with_condition,
                    replacement=apply_edits(lines, [edit], first).strip() if edit else None,
                    example=None if edit else advice.example,
                    changes=advice.changes,
                )
            )
        return sites

    def adapted(self, subject: str, advice: Advice) -> Advice:
        """With the example for this script's framework and GPU."""
        if subject == "mixed_precision":
            return replace(advice, example=MIXED_PRECISION.get((self.framework, self.bfloat16)))
        is_trainers_adamw = self.optimizer == "AdamW" and not self.line_with(r"AdamW\(")
        if self.framework == "transformers" and (subject != "fused_optimizer" or is_trainers_adamw):
            advice = replace(advice, example=FOR_TRANSFORMERS.get(subject, advice.example))
        if subject != "fused_optimizer" or not self.may_resume:
            return advice
        if advice.example == FOR_TRANSFORMERS[subject]:
            return replace(advice, condition=f"{_WHEN_RESUMING}: use it only from a fresh start.")
        condition = f"{advice.condition} {_WHEN_RESUMING}, unless the optimizer has this hook."
        return replace(advice, condition=condition, example=f"{advice.example}\n{keep_fused('optimizer')}")

    def _trees(self, pattern: re.Pattern[str]) -> "Iterator[tuple[str, Tree]]":
        from lit_stallwatch._source.tree import parse

        return ((file, tree) for file, text in self.files.items() if pattern.search(text) and (tree := parse(text)))

    def _callers(self) -> "Callers":
        from lit_stallwatch._source.callers import Callers

        return Callers(self.files.values(), complete=self.has_all_files)
