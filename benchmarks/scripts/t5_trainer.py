"""A small T5 under the Hugging Face Trainer. On a GPU its launches set the pace."""

import torch
from transformers import T5Config, T5ForConditionalGeneration, Trainer, TrainingArguments

sizes = {} if torch.cuda.is_available() else {"vocab_size": 2000, "d_model": 64, "d_ff": 128, "num_layers": 2}
model = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes))
pairs = [{"input_ids": tokens, "labels": tokens[:16]} for tokens in torch.randint(2000, (20_000, 64))]
arguments = TrainingArguments("out", per_device_train_batch_size=8, report_to="none")
Trainer(model, arguments, train_dataset=pairs).train()
