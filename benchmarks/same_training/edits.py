"""Speed-ups of the scripts in `scripts/`, on which the check was developed. Each is a script and pairs of texts."""

LOSS = "loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)"
ATTENTION = """\
        scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        h = F.dropout(scores.softmax(-1), 0.1, self.training) @ v
"""
ROW_LOSSES = """\
    losses = [F.cross_entropy(row[wanted > 0], wanted[wanted > 0]) for row, wanted in zip(logits, targets, strict=True)]
    return torch.stack(losses).mean()
"""
ALL_LOSSES = '    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")\n'
BY_HAND = """\
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.05 * weight.grad
"""
BFLOAT16 = (LOSS, f"with torch.autocast(device, torch.bfloat16):\n            {LOSS}")
LOADER_OF_POINTS = "    for (real,) in loader:\n        real = real.to(device)\n"


def sliced(end):
    start = "    order = torch.randperm(len(points))\n"
    return f"{start}    for at in range(0, {end}, 64):\n        real = points[order[at : at + 64]].to(device)\n"


HARMLESS = {
    "more workers": ("images", ("shuffle=True", "shuffle=True, num_workers=2, persistent_workers=True")),
    "channels_last": ("images", ("Net().to(device)", "Net().to(device, memory_format=torch.channels_last)")),
    "bfloat16": ("images", BFLOAT16),
    "no sync for the total": ("images", ("loss.item()", "loss.detach()"), ("False), batch_size=32", "False), 150")),
    "layers made in another order": (
        "images",
        ("        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16 * 9, 10))\n", ""),
        (
            "self.stem = ",
            "self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(144, 10))\n        self.stem = ",
        ),
    ),
    "renamed layers": ("images", ("self.stem", "self.first"), ("self.block", "self.second"), ("ReLU()", "ReLU(True)")),
    "a vectorised loss": (
        "text",
        (ROW_LOSSES, ALL_LOSSES + "    return ((losses * (targets > 0)).sum(1) / (targets > 0).sum(1)).mean()\n"),
    ),
    "less padding": ("text", ("LONGEST - len(text)", "max(map(len, texts)) - len(text)")),
    "fused attention": (
        "text",
        (ATTENTION, "        h = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)\n"),
    ),
    "one layer for q, k and v": (
        "text",
        (
            "self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))",
            "self.qkv = nn.Linear(WIDTH, 3 * WIDTH)",
        ),
        ("self.query(h), self.key(h), self.value(h)", "self.qkv(h).chunk(3, -1)"),
    ),
    "no accumulation": ("text", ("= 8, 2", "= 16, 1")),
    "a fused optimizer": ("text", ("weight_decay=0.01", "weight_decay=0.01, fused=True")),
    "noise drawn at once": (
        "gan",
        ("torch.stack([torch.randn(8) for _ in real]).to(device)", "torch.randn(len(real), 8, device=device)"),
    ),
    "one pass of the maker": (
        "gan",
        ("critic(maker(noise).detach())", "critic((fake := maker(noise)).detach())"),
        ("critic(maker(noise))", "critic(fake)"),
    ),
    "slices in place of a loader": ("gan", (LOADER_OF_POINTS, sliced("len(points)"))),
    "messages before gathering": ("graphs", ("self.message(nodes[:, sources])", "self.message(nodes)[:, sources]")),
    "an optimizer in place of a loop": (
        "graphs",
        (BY_HAND, "        optimizer.step()\n"),
        ("for _ in range(300)", "optimizer = torch.optim.SGD(model.parameters(), 0.05)\nfor _ in range(300)"),
    ),
    "a logarithm computed once": (
        "vae_lightning",
        ('.astype("float32")\n', '.astype("float32")\n        self.logs = np.log1p(self.rows)\n'),
        ("np.log1p(self.rows[index])", "self.logs[index]"),
    ),
    "bf16-mixed": ("vae_lightning", ("devices=1", 'devices=1, precision="bf16-mixed"')),
    "dynamic padding": ("bert_trainer", ("longest = 64", 'longest = max(len(row["input_ids"]) for row in rows)')),
    "sdpa and bf16": ("bert_trainer", ('"eager"', '"sdpa"'), ("logging_steps=1", "bf16=True")),
}

WRONG = {
    "a stray detach": ("images", ("self.block(features)", "self.block(features.detach())")),
    "a dropped last batch": ("images", ("shuffle=True", "shuffle=True, drop_last=True")),
    "an augmentation cached as it is used": (
        "images",
        ("import copy\n", "import copy\nimport functools\n"),
        ("    def augmented", "    @functools.cache\n    def augmented"),
    ),
    "an augmentation cached beforehand": (
        "images",
        (
            "self.augments = augments\n",
            "self.augments = augments\n        self.cache = [self.augmented(i) for i in range(count)]\n",
        ),
        ("return self.augmented(index)", "return self.cache[index]"),
    ),
    "a scheduler stepped at each batch": (
        "images",
        ("    scheduler.step()\n", ""),
        ("        total +=", "        scheduler.step()\n        total +="),
    ),
    "train() called only once": ("images", ("    model.train()\n", "")),
    "bfloat16 without label smoothing": ("images", BFLOAT16, (", label_smoothing=0.1", "")),
    "a lost mask": ("text", (ROW_LOSSES, ALL_LOSSES + "    return losses.mean()\n")),
    "a mean over tokens": ("text", (ROW_LOSSES, ALL_LOSSES + "    return losses[targets > 0].mean()\n")),
    "a mean turned into a sum": ("text", ("torch.stack(losses).mean()", "sum(losses)")),
    "fused attention that sees ahead": (
        "text",
        (ATTENTION, "        h = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)\n"),
    ),
    "fused attention with no dropout": (
        "text",
        (ATTENTION, "        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)\n"),
    ),
    "a skipped zero_grad": ("gan", ("        critic_optimizer.zero_grad()\n", "")),
    "slices that lose the last batch": ("gan", (LOADER_OF_POINTS, sliced("len(points) - 63"))),
    "one noise for a whole batch": (
        "gan",
        (
            "torch.stack([torch.randn(8) for _ in real]).to(device)",
            "torch.randn(8, device=device).expand(len(real), 8)",
        ),
    ),
    "weights of edges computed once": (
        "graphs",
        (
            "weights = self.strength.sigmoid()",
            'weights = vars(self).setdefault("kept", self.strength.sigmoid().detach())',
        ),
        ("0.05 * weight.grad", "0.05 * (0 if weight.grad is None else weight.grad)"),
    ),
    "gradients never cleared": ("graphs", ("        model.zero_grad()\n", "")),
    "a schedule by steps": ("vae_lightning", ('"interval": "epoch"', '"interval": "step"')),
    "an inverted mask": ("vae_lightning", ("self.rows[index] > 0.5", "self.rows[index] <= 0.5")),
    "no shuffling": ("vae_lightning", (", shuffle=True", "")),
    "no attention mask": ("bert_trainer", ('"attention_mask": tokens > 0, ', "")),
    "the Trainer drops the last batch": ("bert_trainer", ("logging_steps=1", "dataloader_drop_last=True")),
    "shorter texts": ("bert_trainer", ("longest = 64", "longest = 24")),
}
