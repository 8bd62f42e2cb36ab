"""`graphed` gives the eager results. With no GPU, a recording of operators stands in for each graph."""

import copy
import inspect
import io
import pickle
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hazards import JOBS, WIDTH
from recorded_graph import use_on_cpu
from torch import nn

from lit_stallwatch import graphed
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._fixes.graphs import module as graphs


@pytest.fixture
def replays(monkeypatch):
    """The modules that have been replayed, in turn."""
    seen = []
    if not torch.cuda.is_available():
        use_on_cpu(monkeypatch)
    replay = graphs.Capture.replay
    monkeypatch.setattr(graphs.Capture, "replay", lambda it, call: seen.append(call.module) or replay(it, call))
    return seen


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 300 if DEVICE == "cuda" else 130


def train(kind, change, replays=(), steps=STEPS):
    """Returns the model, its losses, and how many replays there were before the last ten steps."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = change(kind().to(DEVICE))
    # With the usual eps, a bias before a batch norm would follow the rounding of its gradient, which is zero.
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4, weight_decay=0.1), []
    counts = []
    for step in range(steps):
        counts.append(len(replays))
        (loss := model.loss(torch.randn(8, WIDTH, device=DEVICE), step)).backward()
        losses.append(loss.detach())
        if step % model.every == model.every - 1:
            optimizer.step()
            optimizer.zero_grad()
        if step % 50 == 49:
            with torch.no_grad():
                model.eval()(torch.ones(3, WIDTH, device=DEVICE))
            model.train()
    return model, torch.stack(losses), counts[-10]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] if kind.needs_gpu else []) for name, kind in JOBS.items()]
)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_it_trains_as_the_eager_module_does_and_says_once_why_it_runs_eagerly(name, device, replays, caplog):
    kind = JOBS[name]
    eager, eager_losses, _ = train(kind, lambda model: model)

    model, losses, earlier = train(kind, graphed, replays)

    torch.testing.assert_close(losses, eager_losses, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert [kind.why in each for each in caplog.messages] == [True] if kind.why else caplog.messages == []
    if kind.replays:
        assert len(replays) >= earlier + 10 and (replays[-1] is model) == (not kind.why)


def test_a_hugging_face_model_is_replayed_whole(replays, caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    eager = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    model = graphed(copy.deepcopy(eager.to(DEVICE)))

    for images in torch.randn(6, 2, 3, 8, 8, device=DEVICE):
        labels = (images.sum((1, 2, 3)) > 0).long()
        torch.testing.assert_close(*(each(images, labels=labels).to_tuple() for each in (model, eager)))

    assert (replays[-2:], caplog.messages) == ([model] * 2, [])


@pytest.mark.parametrize("keywords", [{}, {"use_cache": False}])
def test_a_decoders_layers_are_replayed_without_its_cache_which_evaluation_still_gets(replays, keywords):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    eager = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=9)).to(DEVICE)
    model, mask, preparing = graphed(copy.deepcopy(eager), **keywords), torch.ones(2, 4, device=DEVICE), []

    for tokens in torch.randint(9, (20, 2, 4), device=DEVICE):
        torch.testing.assert_close(*(each(tokens, mask, labels=tokens).loss for each in (model, eager)))
        preparing.append(graphs.has_been_preparing())

    assert (replays[-2:] == list(model.model.layers)) == bool(keywords)
    assert preparing == sorted(preparing, reverse=True) and preparing[4] and not preparing[-1]
    with torch.no_grad():
        assert model.config.use_cache and model(tokens).past_key_values is not None


def text_model(name, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(name, **sizes, vocab_size=9, pad_token_id=0, **options)
    kind = transformers.AutoModelForCausalLM if name == "llama" else transformers.AutoModelForMaskedLM
    no_dropout = {key: 0.0 for key in config.to_dict() if "dropout" in key}
    config.update(no_dropout)
    return kind.from_config(config).to(DEVICE).train(name != "bert")  # as `from_pretrained` and Lightning leave it


def masked_batch(length):
    tokens, mask = torch.randint(2, 9, (2, length), device=DEVICE), torch.ones(2, length, device=DEVICE).long()
    tokens[0, -2:], mask[0, -2:] = 0, 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


@pytest.mark.parametrize(("name", "limit"), [("bert", 50), ("roberta", 51), ("llama", 64)])
def test_ever_new_lengths_are_replayed_at_a_few_and_give_the_eager_gradients(name, limit, replays):
    eager = text_model(name, max_position_embeddings=limit)
    model, counts = graphed(copy.deepcopy(eager), use_cache=False, pad_lengths=True), []

    for length in random.Random(0).sample(range(14, 51), 37):
        batch, before = masked_batch(length), len(replays)
        ours, theirs = model(**batch), eager(**batch)
        (ours.loss + theirs.loss).backward()
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-5)
        counts.append(len(replays) - before)

    gradients = [[each.grad for each in it.parameters()] for it in (model, eager)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert min(counts[-10:]) > 0


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_decoder_is_replayed_at_a_few_lengths_of_its_own_and_of_its_source(name, replays):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 2, "num_layers": 2, "encoder_layers": 1, "decoder_layers": 2}
    config = transformers.AutoConfig.for_model(name, **sizes, vocab_size=9, pad_token_id=0, decoder_start_token_id=1)
    config.update({"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_attention_heads": 2})
    config.update({key: 0.0 for key in config.to_dict() if "dropout" in key})
    eager = transformers.AutoModelForSeq2SeqLM.from_config(config).to(DEVICE).train()
    model = graphed(copy.deepcopy(eager), use_cache=False, pad_lengths=True)

    for length in range(6, 26):
        batch = masked_batch(length + 30) | {"labels": masked_batch(length)["labels"]}
        ours, theirs = model(**batch), eager(**batch)
        (ours.loss + theirs.loss).backward()
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)

    gradients = [[each.grad for each in it.parameters()] for it in (model, eager)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert replays[-1] is (model.decoder.block if name == "t5" else model.model.decoder.layers)[-1]
    batch["decoder_input_ids"] = batch.pop("labels")
    assert model(**batch, use_cache=True).past_key_values.get_seq_length() == length


def test_an_encoder_that_attends_to_an_image_is_not_padded_with_no_mask(replays):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "encoder_hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
    eager = transformers.BlipTextModel(transformers.BlipTextConfig(**sizes, initializer_range=0.5)).to(DEVICE)
    given = {"input_ids": masked_batch(7)["input_ids"], "encoder_hidden_states": torch.randn(2, 3, 16).to(DEVICE)}

    model = graphed(copy.deepcopy(eager), use_cache=False, pad_lengths=True)

    torch.testing.assert_close(model(**given)[0], eager(**given)[0], rtol=1e-4, atol=1e-4)


def test_a_decoder_is_never_padded_beyond_its_last_position(replays):
    transformers = pytest.importorskip("transformers")
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    sizes = {"vocab_size": 9, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 40}
    eager = transformers.WhisperModel(transformers.WhisperConfig(**sizes, **tokens)).decoder.to(DEVICE)
    decoder, source = graphed(copy.deepcopy(eager), use_cache=False, pad_lengths=True), torch.ones(2, 3, 12).to(DEVICE)

    for length in range(33, 41):
        given = {"input_ids": masked_batch(length)["input_ids"], "encoder_hidden_states": source}
        torch.testing.assert_close(decoder(**given)[0], eager(**given)[0], rtol=1e-4, atol=1e-4)

    assert replays[-1] is decoder.layers[0]


def test_a_model_that_is_asked_for_a_tuple_and_has_loras_hook_is_padded_and_its_image_model_is_replayed(replays):
    eager = text_model("bert").bert
    both = nn.ModuleList([copy.deepcopy(eager), nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)).to(DEVICE)])
    text, image = graphed(both, pad_lengths=True)
    text.enable_input_require_grads()

    for length in range(6, 16):
        tokens, mask, _ = masked_batch(length).values()
        torch.testing.assert_close(*(each(tokens, mask, return_dict=False) for each in (text, eager)))
        image(torch.ones(1, 1, 2, 2, device=DEVICE))

    assert replays[-2:] == [text.encoder, image]


@pytest.mark.parametrize("cause", ["hook", "attentions", "no mask", "evaluation", "memory"])
def test_nothing_is_padded_where_that_would_show_or_harm(cause, replays, monkeypatch):
    options = {"output_attentions": True, "attn_implementation": "eager"} if cause == "attentions" else {}
    model, lengths = graphed(text_model("bert", **options), pad_lengths=True), []
    if cause == "hook":
        model.bert.encoder.register_forward_hook(lambda *_: None)
    if cause == "memory":
        model(**masked_batch(9))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2**50)
    embed = model.bert.embeddings.word_embeddings.forward
    model.bert.embeddings.word_embeddings.forward = lambda tokens: lengths.append(tokens.shape[1]) or embed(tokens)

    for _ in range(6):
        with torch.set_grad_enabled(cause != "evaluation"):
            model(**masked_batch(40) | ({"attention_mask": None} if cause == "no mask" else {}))

    assert lengths[-6:] == [40] * 6 and not replays


def test_a_model_with_padded_lengths_keeps_its_signature_and_is_copied_plain(replays):
    eager = text_model("bert").bert
    model = graphed(copy.deepcopy(eager), pad_lengths=True)

    copied, replica = copy.deepcopy(model), model._replicate_for_data_parallel()

    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert copied.forward.__self__ is copied and replica.forward.__self__ is replica
    assert b"stallwatch" not in pickle.dumps(model)


def test_it_does_nothing_on_a_cpu(monkeypatch):
    monkeypatch.setattr(graphs._Replayer, "_choose", None)
    model = graphed(JOBS["LayerDrop"]())

    assert all(model(torch.ones(2, WIDTH)).grad_fn.name() == "AddmmBackward0" for _ in range(9))


def test_a_copy_is_a_plain_module_that_loads_without_us(replays):
    model, *_ = train(JOBS["BatchNorm"], graphed, steps=10)
    rows = torch.ones(8, WIDTH, device=DEVICE)

    copies = copy.deepcopy(model), pickle.loads(saved := pickle.dumps(model)), model._replicate_for_data_parallel()

    assert replays and b"stallwatch" not in saved and list(model.state_dict()) == list(JOBS["BatchNorm"]().state_dict())
    assert all(each._compiled_call_impl is None for each in copies)
    assert torch.equal(copies[0].eval()(rows), model.eval()(rows))


def test_loaded_weights_are_used_by_a_graph_that_was_captured_before(replays):
    model, *_ = train(JOBS["Healthy"], graphed, steps=10)
    other, rows, saved = JOBS["Healthy"]().to(DEVICE), torch.ones(8, WIDTH, device=DEVICE), io.BytesIO()
    torch.save(other.state_dict(), saved)
    saved.seek(0)
    replays.clear()

    model.load_state_dict(torch.load(saved))

    assert torch.equal(model(rows), other(rows)) and replays == [model]


def test_what_is_no_module_is_refused():
    with pytest.raises((StallWatchError, ValueError), match=r"torch\.nn\.Module"):
        graphed(lambda x: x)


def test_importing_it_starts_no_measuring():
    code = (
        "import sys; from lit_stallwatch import graphed; print([m for m in sys.modules if 'stallwatch._record' in m])"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.gpu
def test_memory_is_bounded_over_many_sizes(replays):
    model, reserved = graphed(JOBS["Healthy"]().cuda()), []
    for step in range(1200):
        model(torch.ones(1000 + step % 20, WIDTH, device="cuda")).sum().backward()
        reserved.append(torch.cuda.memory_reserved())

    assert reserved[-1] == reserved[400]
    assert 0 < Counter(replays)[model] <= 1200 * 12 / 20  # a module keeps graphs for twelve sizes


DDP = """
import sys, torch, torch.distributed as dist
from hazards import JOBS, WIDTH
from lit_stallwatch import graphed

dist.init_process_group(sys.argv[1])
for name in ("BatchNorm", "Dropout"):
    weights = []
    for change in (lambda model: model, graphed):
        torch.manual_seed(0)
        model = change(torch.nn.parallel.DistributedDataParallel(JOBS[name]().cuda()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(dist.get_rank())
        for step in range(100):
            with model.no_sync():
                model(torch.randn(8, WIDTH, device="cuda")).square().mean().backward()
            (output := model(torch.randn(8, WIDTH, device="cuda"))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)
    assert "Replay" in output.grad_fn.name(), output.grad_fn
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 1)])
def test_ddp_trains_the_same(backend, ranks):
    Path("train.py").write_text(f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{DDP}")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]

    assert subprocess.run([*launcher, "train.py", backend], check=False).returncode == 0


@pytest.mark.gpu
def test_a_small_classifier_reaches_the_same_accuracy_under_lightning(replays):
    from jobs import trainer
    from lightning.pytorch import LightningModule

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(288, 4)
            self.net = nn.Sequential(*layers)

        def forward(self, images):
            return self.net(images) * (1 + self.current_epoch)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    images = torch.randn(4096, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    labels, accuracies = images.view(-1, 4, 16).sum(2).argmax(1), []
    for change in (lambda model: model, graphed):
        torch.manual_seed(0)
        rows = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images[:3072], labels[:3072]), 32, True)
        trainer(accelerator="gpu", precision="bf16-mixed", max_epochs=4).fit(model := change(Classifier()), rows)
        accuracies.append(float((model.eval()(images[3072:]).argmax(1) == labels[3072:]).float().mean()))

    assert len(replays) > 300 and accuracies[1] == pytest.approx(accuracies[0], abs=0.01) and accuracies[0] > 0.8
