"""What to do about each setting. tests/test_setting_edits.py runs every example and every kind of edit."""

from dataclasses import dataclass, field, replace

from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._model.edit import apply_edits
from lit_stallwatch._model.report import Site

_MOST_LINES = 3  # a choice: more lines than this that might have made a setting say nothing of which did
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
    ),
    "mixed_precision": Advice(
        "mixed precision",
        "Run the forward pass in half precision, with the weights kept in float32. Check that the loss still falls "
        "as it did.",
        "numerics",
    ),
    "channels_last": Advice(
        "the channels_last layout",
        "Keep images with their channels last, as the GPU's convolutions need them.",
        "numerics",
        "model.to(memory_format=torch.channels_last)",
        condition="A .view() of a convolution's output must then become .reshape().",
    ),
    "fused_optimizer": Advice(
        "a fused optimizer",
        "Give the optimizer fused=True, so that one kernel updates each weight.",
        "numerics",
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)",
        condition="It needs dense, real weights, and no foreach=. Lightning refuses it together with both mixed "
        "precision and gradient clipping.",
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
    condition=f"The inputs must keep their sizes, and an output is overwritten by the next call. {_FOR_TORCHS_MODULES}",
)


@dataclass(frozen=True, slots=True)
class Script:
    """The user's files that make settings, and what the run has shown of them."""

    files: dict[str, str] = field(default_factory=dict)
    ran: dict[str, set[int]] = field(default_factory=dict)  # the lines that were seen to run, by file
    framework: str | None = None
    optimizer: str = ""
    bfloat16: bool = True  # the GPU has it

    def sites(self, subject: str, advice: Advice) -> list[Site]:
        """The lines that make the setting, or the one where it would go."""
        from lit_stallwatch._source import switches
        from lit_stallwatch._source.tree import parse

        trees = {file: tree for file, text in self.files.items() if (tree := parse(text))}
        found = [
            (file, tree, each)
            for file, tree in trees.items()
            for each in switches.find(tree, subject, self.framework, bfloat16=self.bfloat16, optimizer=self.optimizer)
        ]
        imports = [each for each in found if each[2].is_new_line]
        # A line for TF32 can follow any one file's imports, but only if no other line would undo it.
        found = switches.likeliest([each for each in found if each not in imports], self.ran) or imports[:1]
        # Only a switch that is on may be switched off at several lines.
        is_sure = (len(found) == 1 or subject == "deterministic") and not self._clashes(subject)
        sites = []
        for file, tree, (node, edit, _) in found if len(found) <= _MOST_LINES else ():
            first, last = tree.start(node)[0], tree.end(node)[0]
            lines, edit = tree.lines[first - 1 : last], edit if is_sure else None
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
        is_trainers_adamw = self.optimizer == "AdamW" and not any("AdamW(" in text for text in self.files.values())
        if self.framework != "transformers" or (subject == "fused_optimizer" and not is_trainers_adamw):
            return advice
        return replace(advice, example=FOR_TRANSFORMERS.get(subject, advice.example))

    def _clashes(self, subject: str) -> bool:
        """Lightning raises for gradient clipping with both mixed precision and a fused optimizer."""
        text = "".join(self.files.values())
        clips = self.framework == "lightning" and ("gradient_clip" in text or "clip_gradients" in text)
        return clips and (subject == "fused_optimizer" or (subject == "mixed_precision" and "fused" in text))
