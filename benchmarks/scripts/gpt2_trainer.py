"""GPT-2 under the Hugging Face Trainer."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

GPU = torch.cuda.is_available()
model = GPT2LMHeadModel(GPT2Config() if GPU else GPT2Config(vocab_size=2000, n_embd=96, n_layer=2))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (20_000, 512 if GPU else 32))]
arguments = TrainingArguments("out", per_device_train_batch_size=8, report_to="none")
Trainer(model, arguments, train_dataset=texts).train()
