"""Syncs that a known library makes, recognised by its frames, with what the user can do about each."""

import re

from lit_stallwatch._rules.edits import substitution
from lit_stallwatch._rules.operations import PRINT, Advice

# By a pattern for the library's frames, innermost first and one to a line.
_KNOWN = {
    r"in _broadcast_sigterm_tensor": Advice(
        "Lightning reads a shared shutdown flag before each batch",
        "This is Lightning's own sync on several ranks, and no setting turns it off.",
        fixable=False,
    ),
    r"torch/distributed/fsdp/": Advice(
        "FSDP holds the host back on purpose, to bound its memory",
        "This is FSDP's own sync. Leave it, unless there is memory to spare for limit_all_gathers=False.",
        fixable=False,
    ),
    r"torch/nn/parallel/distributed\.py:\d+ in _pre_forward": Advice(
        "DDP arranges its gradient buckets",
        "This is DDP's own sync, in its first steps only.",
        fixable=False,
    ),
    r"logger_connector/result\.py:\d+ in metrics": Advice(
        "prog_bar=True makes Lightning read this value back at each step, even with the bar switched off",
        "Drop prog_bar=True, or log the value with on_step=False, on_epoch=True.",
        "self.log(name, value, prog_bar=False)",
        substitution(r"prog_bar\s*=\s*[\w. ]+(?=[,)])", "prog_bar=False"),
    ),
    r"logger_connector\.py:\d+ in log_metrics": Advice(
        "Lightning reads the logged values back each time it writes to the logger",
        "Write less often: raise the Trainer's log_every_n_steps.",
        code="Trainer(log_every_n_steps=200)",
    ),
    r"core/module\.py:\d+ in __to_tensor": Advice(
        "Lightning copies a logged Python number to the GPU, and that copy waits for the queue",
        "Log a tensor, not a Python number: one made on the GPU with torch.full, or without sync_dist a CPU one.",
        "self.log(name, torch.full((), value, device=self.device))",
        substitution(r"(\.log\(\s*[^,]+,\s*)([\w.]+)(?=\s*[,)])", r"\1torch.full((), \2, device=self.device)"),
        copy=True,
    ),
    r"grad_scaler\.py": Advice(
        "GradScaler reads back whether the gradients are finite",
        'Use bfloat16, which needs no scaler (precision="bf16-mixed"), or a fused optimizer, which checks on the GPU '
        "but can't be combined with Lightning's gradient clipping.",
        code="torch.optim.AdamW(parameters, fused=True)",
    ),
    r"torchmetrics/aggregation\.py": Advice(
        "torchmetrics checks each value for NaN",
        'Make the metric with nan_strategy="disable".',
        code='MeanMetric(nan_strategy="disable")',
    ),
    r"torchmetrics/": Advice(
        "torchmetrics checks or counts its input",
        "Make the metric with validate_args=False, call update() at each step and compute() once an epoch. "
        "Macro averaging still syncs.",
        code="Accuracy(..., validate_args=False)",
    ),
    r"torch/distributions/": Advice(
        "torch.distributions checks its arguments",
        "Pass validate_args=False.",
        code="torch.distributions.Distribution.set_default_validate_args(False)",
    ),
    r"in _detect_is_causal_mask": Advice(
        "the mask is read back, to see whether it is causal",
        "Say so yourself: pass is_causal (tgt_is_causal in a decoder).",
    ),
    r"throughput_monitor\.py": Advice(
        "ThroughputMonitor synchronises to time each step",
        "Remove ThroughputMonitor once you have its figures.",
    ),
    r"callbacks/(timer|model_checkpoint|early_stopping)\.py": Advice(
        "a Lightning callback reads a value back to decide whether to stop or save",
        'Have it check less often: every_n_train_steps for checkpoints, Timer(interval="epoch") for max_time.',
    ),
    r"accelerate/data_loader\.py": Advice(
        "Accelerate copies each batch to the GPU, and waits for the copy",
        "Let the copy run in the background, from pinned memory.",
        code='TrainingArguments(..., dataloader_pin_memory=True, accelerator_config={"non_blocking": True})',
        copy=True,
    ),
    r"^transformers/trainer\.py:\d+ in (_run_epoch|_inner_training_loop)": Advice(
        "the Trainer checks each loss for NaN, only to keep it out of the logged mean",
        "Turn the check off with logging_nan_inf_filter=False.",
        code="TrainingArguments(..., logging_nan_inf_filter=False)",
    ),
    r"^transformers/trainer\.py:\d+ in _maybe_log_save_evaluate": Advice(
        "the Trainer reads the loss back to log it",
        "Log less often: raise logging_steps.",
        code="TrainingArguments(..., logging_steps=200)",
    ),
    r"^transformers/(masking_utils|modeling_attn_mask_utils)\.py": Advice(
        "transformers reads the attention mask back, to see whether anything is masked",
        "Where batches have no padding, pass no attention_mask. Otherwise pass a ready four-dimensional one, or "
        "compile the model, which skips the check.",
    ),
    r"torch/_tensor(_str)?\.py:\d+ in (__format__|__repr__|_str)": PRINT,
    r"in \w*batch_to_device|transformers/trainer\.py:\d+ in _prepare_input": Advice(
        "the batch is copied to the GPU from memory that isn't pinned, so the copy waits for the queue",
        "Give the DataLoader pin_memory=True. A batch class of your own needs a pin_memory() method, and a to() "
        "that passes non_blocking=True.",
        "DataLoader(..., pin_memory=True)",
        substitution(r"^((?:return|[\w.]+ =) [\w.]*DataLoader\((?!.*pin_memory).*[^,\s])\)$", r"\1, pin_memory=True)"),
        copy=True,
    ),
}
_PATTERNS = [(re.compile(pattern), advice) for pattern, advice in _KNOWN.items()]
BATCH_TRANSFER = _PATTERNS[-1][1]


def recognise(frames: tuple[str, ...]) -> Advice | None:
    text = "\n".join(frames)
    return next((advice for pattern, advice in _PATTERNS if pattern.search(text)), None)
