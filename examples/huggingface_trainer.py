"""BERT under the Hugging Face Trainer, with random weights and made-up sentences. It downloads nothing.

python huggingface_trainer.py && python huggingface_trainer.py --fixed
stallwatch compare runs/bert_slow runs/bert_fixed
"""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from lit_stallwatch import HFStallWatch

FIXED = "--fixed" in sys.argv
GPU = torch.cuda.is_available()
batch_size, length, layers = (64, 256, 12) if GPU else (1, 8, 1)

sentences = [{"input_ids": torch.randint(30000, (length,)).tolist(), "labels": n % 2} for n in range(60 * batch_size)]
fixes = {"logging_nan_inf_filter": False, "accelerator_config": {"non_blocking": True}} if FIXED else {}
arguments = TrainingArguments(
    f"runs/bert_{'fixed' if FIXED else 'slow'}",
    num_train_epochs=1,
    per_device_train_batch_size=batch_size,
    bf16=GPU,
    save_strategy="no",
    report_to=[],
    **fixes,
)
model = BertForSequenceClassification(BertConfig(num_hidden_layers=layers))
Trainer(model, arguments, train_dataset=sentences, callbacks=[HFStallWatch()]).train()
