import pytest
import torch
from jobs import global_state, sites, sleep, warned

from lit_stallwatch._torch.versions import PROFILE_HOOK_IS_HARMLESS

transformers = pytest.importorskip("transformers")

from lit_stallwatch import HFStallWatch  # noqa: E402

pytestmark = pytest.mark.usefixtures("fake_clock")


class Sentences(torch.utils.data.Dataset):
    def __init__(self, count, fetch_ms=0):
        self.count, self.fetch_ms = count, fetch_ms

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        sleep(self.fetch_ms)
        return {"input_ids": torch.arange(8) + index % 5, "labels": index % 2}


def train(*callbacks, fetch_ms=0, **options):
    transformers.set_seed(0)
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **size))
    model.register_forward_hook(lambda *_: sleep(15))
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], **{**defaults, **options})
    data = {"train_dataset": Sentences(28, fetch_ms), "eval_dataset": Sentences(24)}
    transformers.Trainer(model, arguments, callbacks=list(callbacks), **data).train()
    return model


def test_a_step_counts_the_samples_of_all_its_micro_batches():
    train(watch := HFStallWatch(active=0), gradient_accumulation_steps=2, eval_strategy="epoch")

    loops = watch.report().to_dict()["loops"]
    assert [loop["samples_per_step"] for loop in loops.values()] == [4, 8]
    assert loops["train"]["tokens_per_s"] == pytest.approx(8 * loops["train"]["samples_per_s"])


def test_a_slow_dataset_is_found_and_the_weights_are_the_same():
    bare, before = train(eval_strategy="epoch"), global_state()

    watched = train(watch := HFStallWatch(), fetch_ms=10, eval_strategy="epoch")

    report = watch.report().to_dict()
    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert [loop["steps"] for loop in report["loops"].values()] == [28, 6]
    assert all(report["loops"]["train"]["breakdown_ms"][part] > 0 for part in ("transfer", "backward", "optimizer"))
    assert warned(report) == ["data_wait"]
    assert "dataloader_num_workers" in report["findings"][0]["fix"] or "cores" in report["findings"][0]["fix"]
    assert len(report["windows"]) == 2
    assert any("logging_nan_inf_filter" in site["fix"] for site in sites(report)) or not PROFILE_HOOK_IS_HARMLESS
    assert global_state() == before


def test_its_healthy_twin_is_silent_and_a_step_is_an_optimizer_step():
    train(watch := HFStallWatch(), logging_nan_inf_filter=False, gradient_accumulation_steps=2)

    report = watch.report().to_dict()
    assert (report["loops"]["train"]["steps"], warned(report), sites(report)) == (14, [], [])


def test_an_exception_in_a_window_puts_everything_back():
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            assert state.global_step < 20

    before = global_state()
    with pytest.raises(AssertionError):
        train(watch := HFStallWatch(), Failing())

    assert global_state() == before
    assert watch.report().to_dict()["loops"]["train"]["steps"] == 19


def test_a_callback_can_save_its_own_attributes():
    class Counting(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
        def on_step_end(self, args, state, control, **_):
            self.steps = state.global_step
            sleep(25)

        def state(self):
            return {"args": {}, "attributes": vars(self)}

    hook = Counting.on_step_end
    train(watch := HFStallWatch(), Counting(), save_strategy="steps", save_steps=20)

    assert "Counting" in [finding["subject"] for finding in watch.report().to_dict()["findings"]]
    assert Counting.on_step_end is hook
