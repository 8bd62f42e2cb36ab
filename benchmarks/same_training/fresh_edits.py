"""A second set of speed-ups that the check has not been tuned to."""

SCORES = "scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5"
ERROR = "error = ((self.decoder(code) - rows).square() * is_valid).sum() / is_valid.sum()"
MAKER_PASS = "        F.softplus(-critic(maker(noise))).mean().backward()\n"
NORMALISING = "(self.images[index] / 255 - 0.5) / 0.25"
UPDATE = "            for weight in model.parameters():\n                weight -= 0.05 * weight.grad\n"

HARMLESS = {
    "one multiplication to normalise": ("images", (NORMALISING, "self.images[index] * (4 / 255) - 2")),
    "a validation in inference mode": (
        "images",
        ("with torch.no_grad():\n        right", "with torch.inference_mode():\n        right"),
    ),
    "queries scaled before the product": ("text", (SCORES, "scores = (q * q.shape[-1] ** -0.5) @ k.mT")),
    "a slice of the places' table": (
        "text",
        ("self.places(torch.arange(tokens.shape[1], device=tokens.device))", "self.places.weight[: tokens.shape[1]]"),
    ),
    "a critic that is frozen for the maker's pass": (
        "gan",
        (MAKER_PASS, f"        critic.requires_grad_(False)\n{MAKER_PASS}        critic.requires_grad_(True)\n"),
    ),
    "a log-sigmoid in place of softplus": ("gan", ("F.softplus(-critic(real))", "(-F.logsigmoid(critic(real)))")),
    "the update in one call": (
        "graphs",
        (
            UPDATE,
            "            weights = list(model.parameters())\n"
            "            torch._foreach_add_(weights, [each.grad for each in weights], alpha=-0.05)\n",
        ),
    ),
    "the edges' weights divided first": (
        "graphs",
        ("self.strength.sigmoid()", "self.strength.sigmoid() / 15"),
        ("messages) / 15", "messages)"),
    ),
    "an error of the valid values only": (
        "vae_lightning",
        (ERROR, "error = nn.functional.mse_loss(self.decoder(code)[is_valid], rows[is_valid])"),
    ),
    "the Trainer's fused AdamW, and padding to eights": (
        "bert_trainer",
        ('"adamw_torch"', '"adamw_torch_fused"'),
        ("longest = 64", 'longest = -(-max(len(row["input_ids"]) for row in rows) // 8) * 8'),
    ),
}

WRONG = {
    "a normalisation that loses its shift": ("images", (NORMALISING, "self.images[index] * (4 / 255)")),
    "an average kept at every tenth step": (
        "images",
        ("images, labels in loader:", "step, (images, labels) in enumerate(loader):"),
        (
            "        total += loss.item()\n",
            "        total += loss.item()\n        if step % 10:\n            continue\n",
        ),
    ),
    "momentum that is not Nesterov's": ("images", ("nesterov=True", "fused=True")),
    "a scale that is lost": ("text", (SCORES, "scores = q @ k.mT")),
    "accumulation with no division": ("text", (" / ACCUMULATED", "")),
    "one block that is used twice": ("text", ("Block() for _ in range(2)", "[Block()] * 2")),
    "a critic that stays frozen": (
        "gan",
        (MAKER_PASS, f"        critic[0].requires_grad_(False)\n{MAKER_PASS}"),
    ),
    "a maximum in place of a sum": (
        "graphs",
        ("index_add(1, targets, messages) / 15", 'index_reduce(1, targets, messages, "amax")'),
    ),
    "a code with no noise": ("vae_lightning", (" + torch.randn_like(mean) * (log_variance / 2).exp()", "")),
    "the Trainer with no warm-up": ("bert_trainer", ("warmup_steps=20", "warmup_steps=0")),
}
