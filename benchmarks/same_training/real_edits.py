"""What `tune` tries, on the full-size models of `benchmarks/scripts`. They need a GPU."""

TF32 = ("import torch\n", 'import torch\n\ntorch.set_float32_matmul_precision("high")\n')
LOSS = "loss = torch.nn.functional.cross_entropy(model(images), labels)"
BFLOAT16 = (LOSS, f"with torch.autocast(device, torch.bfloat16):\n            {LOSS}")
FLOAT16 = ("devices=1", 'devices=1, precision="16-mixed"')
MIXED = ("devices=1", 'devices=1, precision="bf16-mixed"')
CHANNELS_LAST = ("resnet50().to(device)", "resnet50().to(device, memory_format=torch.channels_last)")
FUSED = ("lr=1e-5", "lr=1e-5, fused=True")


def argument(text):
    return 'report_to="none"', f'report_to="none", {text}'


HARMLESS = {
    "ResNet compiled in bfloat16": ("resnet_plain", BFLOAT16, ("optimizer = ", "model.compile()\noptimizer = ")),
    "ResNet in TF32": ("resnet_plain", TF32),
    "ResNet in bfloat16": ("resnet_plain", BFLOAT16),
    "ResNet with channels_last and a fused optimizer": ("resnet_plain", CHANNELS_LAST, FUSED),
    "GPT-2 compiled in bfloat16": ("gpt2_trainer", argument("bf16=True, torch_compile=True")),
    "GPT-2 in TF32": ("gpt2_trainer", TF32),
    "T5 in bfloat16": ("t5_trainer", argument("bf16=True")),
    "ViT in bfloat16 with a fused optimizer": ("vit_lightning", MIXED, FUSED),
    "ViT in float16": ("vit_lightning", FLOAT16),
    "MobileNet with workers": ("augmented_lightning", ("shuffle=True", "shuffle=True, num_workers=3")),
    "MobileNet in bfloat16": ("augmented_lightning", MIXED),
}
WRONG = {
    "ResNet in bfloat16 with one block detached": (
        "resnet_plain",
        BFLOAT16,
        ("optimizer = ", "model.layer2[1].conv1.register_forward_pre_hook(lambda _, x: x[0].detach())\noptimizer = "),
    ),
    "GPT-2 in bfloat16 with no dropout in attention": (
        "gpt2_trainer",
        argument("bf16=True"),
        ("GPT2Config() if", "GPT2Config(attn_pdrop=0) if"),
    ),
}
