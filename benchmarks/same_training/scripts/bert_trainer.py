"""The Hugging Face Trainer: a tiny BERT that classifies padded text."""

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed


def collate(rows):
    longest = 64
    tokens = torch.stack([F.pad(row["input_ids"], (0, longest - len(row["input_ids"]))) for row in rows])
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": torch.tensor([row["labels"] for row in rows])}


set_seed(1)
lengths = torch.randint(5, 30, (700,)).tolist()
rows = [{"input_ids": torch.randint(1, 200, (length,)), "labels": length % 3} for length in lengths]
sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
model = BertForSequenceClassification(BertConfig(vocab_size=200, num_labels=3, attn_implementation="eager", **sizes))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=16,
    num_train_epochs=20,
    learning_rate=1e-4,
    warmup_steps=20,
    weight_decay=0.01,
    optim="adamw_torch",
    logging_steps=1,
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
)
Trainer(model, arguments, train_dataset=rows, data_collator=collate).train()
