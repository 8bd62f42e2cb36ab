"""Speed-ups of other kinds than those in `edits.py`. They were written once the check was finished."""

AVERAGING = """\
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.mul_(0.99).add_(weight, alpha=0.01)
"""
GATHERING = "gathered = torch.zeros_like(nodes).index_add(1, targets, messages) / 15"
TWO_PASSES = """\
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(maker(noise).detach())).mean().backward()
"""
ONE_PASS = "        of_real, of_fake = critic(torch.cat([real, maker(noise).detach()])).chunk(2)\n"
CHECKPOINTING = ("x = block(x)", "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)")

HARMLESS = {
    "the average in one call": (
        "images",
        (AVERAGING, "            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.01)\n"),
    ),
    "a validation every fifth epoch": (
        "images",
        ("    model.eval()\n", "    if epoch % 5 != 4:\n        continue\n    model.eval()\n"),
    ),
    "a loader that is read one batch ahead": (
        "images",
        (
            "for epoch in range(90):\n",
            "def ahead(batches):\n    last = None\n    for batch in batches:\n"
            "        batch = [each.to(device, non_blocking=True) for each in batch]\n"
            "        if last:\n            yield last\n        last = batch\n"
            "    yield last\n\n\nfor epoch in range(90):\n",
        ),
        ("images, labels in loader:", "images, labels in ahead(loader):"),
    ),
    "a mask kept in a buffer": (
        "text",
        (
            "        self.out = ",
            '        self.register_buffer("ahead", torch.ones(48, 48).triu(1).bool())\n        self.out = ',
        ),
        ("torch.ones_like(scores, dtype=torch.bool).triu(1)", "self.ahead[: x.shape[1], : x.shape[1]]"),
    ),
    "activations computed again": (
        "text",
        ("from torch import nn\n", "import torch.utils.checkpoint\nfrom torch import nn\n"),
        CHECKPOINTING,
    ),
    "real and fake in one pass": (
        "gan",
        (TWO_PASSES, ONE_PASS + "        (F.softplus(-of_real) + F.softplus(of_fake)).mean().backward()\n"),
    ),
    "a dense matrix in place of index_add": (
        "graphs",
        (GATHERING, "gathered = F.one_hot(targets, NODES).T.float() @ messages / 15"),
    ),
    "one layer for the mean and the variance": (
        "vae_lightning",
        ("self.mean, self.log_variance = nn.Linear(64, 4), nn.Linear(64, 4)", "self.both = nn.Linear(64, 8)"),
        ("self.mean(hidden), self.log_variance(hidden)", "self.both(hidden).chunk(2, -1)"),
    ),
    "no sanity check, and less logging": (
        "vae_lightning",
        ("devices=1", "devices=1, num_sanity_val_steps=0, enable_progress_bar=False"),
        ("loss.item(), prog_bar=True", "loss"),
    ),
    "the Trainer with workers, and no check for NaN": (
        "bert_trainer",
        ("logging_steps=1", "logging_nan_inf_filter=False, dataloader_num_workers=2"),
    ),
}

WRONG = {
    "the average in one call, with its weights swapped": (
        "images",
        (AVERAGING, "            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.99)\n"),
    ),
    "batch norm that keeps no statistics": (
        "images",
        ("BatchNorm2d(16)", "BatchNorm2d(16, track_running_stats=False)"),
    ),
    "a validation that leaves out eval()": ("images", ("    model.eval()\n", "")),
    "no clipping": ("text", ("            nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n", "")),
    "Adam in place of AdamW": ("text", ("optim.AdamW(", "optim.Adam("), ("decay=0.01", "decay=0.01, fused=True")),
    "heads joined by a view": ("text", ("h.transpose(1, 2).flatten(2)", "h.reshape(x.shape)")),
    "the maker trained every second batch": (
        "gan",
        ("for (real,) in loader", "for number, (real,) in enumerate(loader)"),
        (
            "        maker_optimizer.zero_grad()\n",
            "        if number % 2:\n            continue\n        maker_optimizer.zero_grad()\n",
        ),
    ),
    "an assignment in place of index_add": (
        "graphs",
        (GATHERING, "gathered = torch.zeros_like(nodes)\n        gathered[:, targets] += messages / 15"),
    ),
    "half of each epoch": ("vae_lightning", ("devices=1", "devices=1, limit_train_batches=0.5")),
    "texts grouped by length": (
        "bert_trainer",
        ("sizes = ", 'rows.sort(key=lambda row: len(row["input_ids"]))\nsizes = '),
        ("longest = 64", 'longest = max(len(row["input_ids"]) for row in rows)'),
        (
            "Trainer(model, arguments",
            "Trainer._get_train_sampler = lambda *_: range(len(rows))\nTrainer(model, arguments",
        ),
    ),
}
