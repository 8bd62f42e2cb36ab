"""The GPU logic, on runs that were recorded on an H100. The jobs are those of benchmarks/ and test_gpu.py."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from jobs import DATA, finding, sites, warned
from test_gpu import ASSIGNING, BLOCKS

from lit_stallwatch import analyze


def recorded(name):
    return analyze(DATA / "runs" / name).to_dict()


@pytest.mark.parametrize(
    ("name", "slow_ms", "fixed_ms"),
    [
        ("timer_callback", 25.22, 19.49),
        ("two_streams", 22.20, 18.35),
        ("accumulated_item", 17.83, 16.46),
        ("graphed_print", 17.84, 14.13),
    ],
)
def test_a_syncs_saving_is_near_what_its_fix_was_measured_to_bring(name, slow_ms, fixed_ms):
    sync = finding(recorded(name), "sync")

    assert (sync["severity"], sync["basis"]) == ("warning", "replay")
    assert sync["saving"] == pytest.approx(1 - fixed_ms / slow_ms, abs=0.03)
    assert sync["sites"][0]["text"].endswith(f"# stall: {name}")
    assert "power limit" not in sync["message"]
    assert sync["sites"][0]["per_step"] == (0.25 if name == "accumulated_item" else 1)


@pytest.mark.parametrize(
    ("name", "slow_ms", "fixed_ms"), [("tensor_in_forward", 28.2, 22.6), ("nan_check_lstm", 30.9, 26.3)]
)
def test_a_saving_allows_for_the_power_limit(name, slow_ms, fixed_ms):
    found = recorded(name)["findings"][0]

    assert found["saving"] == pytest.approx(1 - fixed_ms / slow_ms, abs=0.02)
    assert "power limit" in found["message"]


@pytest.mark.parametrize(
    ("name", "said"), [("masked_loss", False), ("tensor_in_forward", False), ("pageable_batch", True)]
)
def test_a_large_saving_with_no_power_reading_says_so(name, said):
    assert any("power" in caveat for caveat in recorded(name)["caveats"]) == said


def test_a_sync_in_both_forward_and_backward_of_a_host_bound_job():
    assert finding(recorded("masked_loss"), "sync")["saving"] == pytest.approx(1 - 35.3 / 36.9, abs=0.02)


def test_a_sync_in_forward_is_priced_on_a_host_that_only_just_keeps_up_without_it():
    found = finding(recorded("weights_from_the_cpu"), "blocking_copy")

    assert found["saving"] == pytest.approx(1 - 23.16 / 26.99, abs=0.02)


def test_a_quick_line_after_a_slow_one_is_not_blamed_for_the_samples_that_fall_on_it():
    """`busy` takes 3 ms. Two of the five samples in its gap are on the next line."""
    slow_lines = [each for each in recorded("weights_from_the_cpu")["findings"] if each["kind"] == "slow_line"]

    assert [each["subject"] for each in slow_lines] == ["busy"]
    assert slow_lines[0]["sites"][0]["cpu_ms"] == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(("name", "within"), [("too_few_workers", 0.01), ("waits_near_the_burst_threshold", 0.015)])
def test_workers_that_set_the_pace_save_all_but_the_gpus_own_time(name, within):
    assert finding(recorded(name), "data_wait")["saving"] == pytest.approx(1 - 23.08 / 41.71, abs=within)


def test_a_sync_that_gains_little_is_a_note_with_its_line():
    report = recorded("upload_stream")

    assert warned(report) == []
    assert finding(report, "sync")["saving"] == pytest.approx(1 - 29.32 / 30.09, abs=0.005)
    assert sites(report)[0]["text"].endswith("# stall: upload_stream")


def test_a_window_that_lost_its_kernels_prices_nothing_and_says_so():
    shutil.copytree(DATA / "runs" / "timer_callback", "run")
    (path,) = Path("run").glob("raw/*/*.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    path.write_text(json.dumps([event for event in events if not event["cat"].startswith(("kernel", "gpu_"))]))

    report = analyze("run").to_dict()

    assert finding(report, "sync")["saving"] is None
    assert any("holds no GPU work" in caveat for caveat in report["caveats"])


def test_a_callback_that_synchronises_is_named_and_not_blamed_twice():
    report = recorded("timer_callback")

    assert (warned(report), report["loops"]["train"]["verdict"]) == (["sync"], "sync_bound")
    assert "StepTimer" in report["findings"][0]["message"]
    assert sites(report)[0]["waited_for"] == "backward"


@pytest.mark.parametrize("name", ["hidden_data_wait", "print_while_compute_bound", "items_on_an_empty_queue"])
def test_a_job_with_nothing_to_gain_gets_no_warning(name):
    assert warned(recorded(name)) == []


def test_a_fetch_behind_queued_work_is_hidden():
    loop = recorded("hidden_data_wait")["loops"]["train"]

    assert (loop["breakdown_ms"]["data_wait"], loop["hidden_data_wait_ms"]) == pytest.approx((0, 15.3), abs=0.4)


@pytest.mark.parametrize("name", ["pageable_batch", "many_unpinned_tensors"])
def test_unpinned_batches_lead_to_the_loaders_line(name):
    report = recorded(name)

    assert warned(report) == ["blocking_copy"]
    assert "DataLoader(" in sites(report)[0]["text"]
    assert "pin_memory=True" in report["findings"][0]["fix"]


def test_unpinned_batches_and_a_progress_bar_each_promise_less_than_both():
    report = recorded("unpinned_and_progress_bar")

    assert report["saving_if_all_fixed"] == pytest.approx(1 - 19.59 / 33.54, abs=0.03)
    assert all(each["saving"] < 0.26 for each in report["findings"] if each["sites"])


def test_a_launch_bound_step_names_its_modules():
    report = recorded("launch_bound")

    assert (warned(report), report["saving_if_all_fixed"]) == (["launch_bound"], 0)
    assert "MultiheadAttention" in report["findings"][0]["message"]


def test_every_blocking_case_is_found_at_its_line_and_no_other():
    lines = {site["text"] for site in sites(recorded("sync_cases")) if site["file"] == "sync_cases.py"}

    assert {line.split('"')[1] for line in lines} == {name for name in BLOCKS if BLOCKS[name]} - set(ASSIGNING)


@pytest.mark.parametrize(
    ("text", "fix", "per_step"),
    [
        ("loss.item()", "Keep the tensor", 1 / 20),
        ("loss.tolist()", "convert them", 1 / 50),
        ("prog_bar=True", "Drop prog_bar", 1),
        ("prog_bar=True", "log_every_n_steps", 1 / 50),
        ('"rate"', "Log a tensor", 1),
        ("mean.update", 'nan_strategy="disable"', None),
        ("float(loss", "intended", 1),
        (".fit(", "bf16-mixed", 1),
    ],
)
def test_rare_syncs_and_lightnings_own_have_their_line_rate_and_fix(text, fix, per_step):
    site = next(each for each in sites(recorded("lightning_syncs")) if text in each["text"] and fix in each["fix"])

    assert site["per_step"] == pytest.approx(per_step) if per_step else site["per_step"] >= 1


def test_a_sync_in_backward_leads_to_its_forward_line():
    assert [site["text"] for site in sites(recorded("sync_in_backward"))] == ["return torch.prod(self.net(batch[0]))"]


def test_allocator_retries():
    assert "retried" in finding(recorded("allocator_retries"), "allocator")["message"]


def test_launches_that_the_gpu_waits_for_are_not_called_hidden():
    report = analyze(DATA / "runs" / "sync_in_backward" / "raw").to_dict()

    launches = next(call for call in report["loops"]["trace"]["calls"] if call["name"] == "cudaLaunchKernel")
    assert (report["loops"]["trace"]["verdict"], "mostly waiting" in launches["meaning"]) == ("launch_bound", True)


def test_a_librarys_syncs_stay_out_of_the_saving_that_the_users_edits_bring():
    report = recorded("graphs")

    users = finding(report, "sync")
    (library,) = [each for each in report["findings"] if each["subject"] == "torch_geometric"]
    # In other runs, with a faster host, those two edits were measured to save 34 to 35%.
    assert (users["severity"], users["saving"]) == ("warning", pytest.approx(0.35, abs=0.05))
    assert [site["replacement"] for site in users["sites"]] == [
        "return DataLoader(Batches(self.batch), batch_size=None, num_workers=WORKERS, pin_memory=True)",
        'self.log("loss", loss, prog_bar=False, batch_size=1)',
    ]
    assert (library["severity"], library["saving"]) == ("note", None)
    assert [(site["file"], site["line"]) for site in library["sites"]] == [
        ("torch_geometric/utils/loop.py", 650),
        ("torch_geometric/utils/_scatter.py", 48),
    ]
    assert report["saving_if_all_fixed"] < users["saving"] + 0.02
    assert "data_wait" not in warned(report)


@pytest.mark.parametrize(
    ("name", "kind", "slow_ms", "fixed_ms"),
    [
        ("numpy_noise", "slow_line", 64.70, 26.26),
        ("work_after_a_read", "slow_line", 83.29, 65.66),
        ("slow_backward_hook", "slow_line", 67.07, 26.16),
        ("rare_request", "slow_line", 43.07, 26.11),
        ("row_mask_loop", "sync", 46.74, 23.95),
        ("workers_share_cores", "setting", 75.10, 26.13),
    ],
)
def test_host_work_is_named_and_priced_near_what_its_fix_brought(name, kind, slow_ms, fixed_ms):
    report = recorded(name)

    assert warned(report)[0] == kind and "launch_bound" not in warned(report)
    assert report["findings"][0]["sites"][0]["text"].endswith(f"# stall: {name}")
    assert report["findings"][0]["saving"] == pytest.approx(1 - fixed_ms / slow_ms, abs=0.05)


def test_host_work_that_queued_kernels_hide_raises_nothing():
    assert "slow_line" not in [each["kind"] for each in recorded("hidden_line")["findings"]]


def test_workers_for_a_pipeline_of_torchvisions_gain_what_was_measured():
    found = finding(recorded("color_jitter"), "data_wait")

    assert found["fix"].startswith("Set num_workers=12 ") and found["saving"] == pytest.approx(0.898, abs=0.02)
    assert (found["sites"][0]["op"], found["sites"][0]["share"]) == ("ColorJitter", pytest.approx(0.836, abs=0.05))
    assert "on 640x480 images before RandomResizedCrop" in found["message"]


def settings_of(report):
    return {each["subject"]: each for each in report["findings"] if each["kind"] == "setting"}


@pytest.mark.parametrize(
    ("name", "measured"),
    [
        ("bert", {"mixed_precision": 0.589, "tf32": 0.542, "attention": 0.064}),
        ("resnet50", {"channels_last": 0.133, "mixed_precision": 0.077}),
    ],
)
def test_opportunities_are_near_what_they_were_measured_to_gain(name, measured):
    report = recorded(name)

    offered = {subject: each for subject, each in settings_of(report).items() if each["basis"] != "bound"}
    assert list(offered) == list(measured) and {each["severity"] for each in offered.values()} == {"note"}
    assert {subject: each["saving"] for subject, each in offered.items()} == pytest.approx(measured, abs=0.05)
    assert report["saving_if_all_fixed"] < 0.3
    assert ("Mixed precision would cut" in report["loops"]["train"]["summary"]) == (name == "bert")


def test_a_job_that_has_the_settings_is_told_so_and_offered_none_of_them():
    report = analyze(DATA / "runs" / "resnet50_with_settings")

    taken = ["tf32", "mixed_precision", "channels_last", "fused_optimizer"]
    assert report.to_dict()["loops"]["train"]["settings_in_use"] == taken
    assert not settings_of(report.to_dict()).keys() & set(taken) and "Already in use: TF32" in str(report)


@pytest.mark.parametrize(
    ("name", "measured"), [("anomaly_mode", 0.797), ("launch_blocking", 0.535), ("cudnn_benchmark", 0.986)]
)
def test_a_debugging_switch_is_the_one_warning_at_its_line(name, measured):
    report = recorded(name)

    assert warned(report) == ["setting"] and settings_of(report)[name]["sites"][0]["text"].endswith(f"# stall: {name}")
    assert settings_of(report)[name]["saving"] == pytest.approx(measured, abs=0.03)


@pytest.mark.parametrize(
    ("name", "measured", "fix"), [("index_with_repeats", 0.62, "embedding"), ("odd_vocabulary", 0.82, "multiples of 8")]
)
def test_a_slow_operator_has_its_line_and_a_true_ceiling(name, measured, fix):
    found = finding(recorded(name), "slow_op")

    assert found["sites"][0]["text"].endswith(f"# stall: {name}") and fix in found["fix"] and found["saving"] > measured


def test_a_large_product_near_the_gpus_speed_is_no_finding():
    report = recorded("padded_vocabulary")

    assert warned(report) == [] and report["loops"]["train"]["operators"][0]["flops_per_s"] == pytest.approx(
        855e12, rel=0.02
    )


def test_a_leak_on_the_gpu_has_its_rate_and_its_line():
    found = finding(recorded("kept_outputs"), "memory")

    assert (found["severity"], found["subject"]) == ("warning", "device") and "16.0 MiB" in found["title"]
    assert "about 4,900 steps" in found["message"] and found["sites"][0]["text"].endswith("# stall: kept_outputs")


@pytest.mark.parametrize("name", ["color_jitter", "workers_share_cores", "graphs"])
def test_all_fixes_together_save_no_less_than_the_first(name):
    report = recorded(name)

    loop = report["loops"]["train"]
    assert loop["fixed_step_ms"] <= loop["step_ms"] - report["findings"][0]["saved_ms"] + 0.01


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("slow_backward_hook", []),
        ("numpy_noise", ["Compiling with torch.compile"]),
        ("launch_bound", ["Compiling with CUDA graphs"]),
    ],
)
def test_a_slow_line_is_no_reason_to_compile(name, offered):
    assert [each["title"] for each in recorded(name)["findings"] if each["subject"] == "compile"] == offered


def test_a_line_that_turned_slow_halfway_saves_only_what_the_later_steps_lost():
    report = recorded("slowdown")

    line, slowdown = finding(report, "slow_line"), finding(report, "slowdown")
    assert warned(report) == ["slow_line", "slowdown"]
    assert line["saving"] == pytest.approx(slowdown["saving"], abs=0.03)
    assert report["saving_if_all_fixed"] == pytest.approx(slowdown["saving"], abs=0.03)
    assert any("only the steps since it became slower, at step 90" in caveat for caveat in report["caveats"])


def test_a_loop_that_takes_little_of_a_launch_bound_step_is_not_named():
    assert finding(recorded("launches_beside_a_small_loop"), "launch_bound")["sites"] == []


def test_too_few_threads_for_a_job_on_16_cores_are_named_with_a_true_ceiling():
    (found,) = [each for each in recorded("few_threads")["findings"] if each["subject"] == "threads"]

    assert (found["advised"], found["basis"], found["saving"] > 0.63) == ({"threads": 16}, "bound", True)


def test_launches_are_no_warning_beside_a_line_that_takes_most_of_the_step():
    assert "launch_bound" not in warned(recorded("slowdown"))


def test_a_larger_batch_is_given_no_figure():
    assert list(settings_of(recorded("mobilenet"))) == ["compile", "fused_optimizer"]


def test_a_batch_is_not_said_to_take_longer_than_its_one_worker_was_seen_to_need():
    report = recorded("tiny_transforms")

    batch_ms = float(re.search(r"A batch takes ([\d.]+) ms", finding(report, "data_wait")["message"])[1])
    assert batch_ms == pytest.approx(report["loops"]["train"]["step_ms"], rel=0.1)


def test_a_window_that_is_cut_among_its_launches_does_not_look_idle():
    shutil.copytree(DATA / "runs" / "print_while_compute_bound", "run")
    (path,) = Path("run").glob("raw/*/*.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    operators = [event for event in events if event["cat"] in ("cpu_op", "user_annotation")]
    calls = [event for event in events if event["cat"].startswith(("cuda_", "kernel", "gpu_"))]
    calls.sort(key=lambda event: event["args"].get("correlation", 0))
    path.write_text(json.dumps(operators + calls[: len(calls) // 3])[:-20])

    report = analyze("run").to_dict()

    assert (warned(report), report["loops"]["train"]["device_busy"]) == ([], None)
    assert any("launches of its last steps" in caveat for caveat in report["caveats"])
