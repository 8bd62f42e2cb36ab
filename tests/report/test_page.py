"""The page in a real browser: as report.html, and as a tab of a real TensorBoard."""

import itertools
import json
import os
import re
import shutil
import urllib.error
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path

import msgspec
import numpy as np
import pytest
from boards import get, tensorboard
from clocks import eventually, sleep
from jobs import DATA, loader
from markdown import markdown
from packaging.version import Version
from traces import Recorder, synced_step

from lit_stallwatch import Watcher
from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._cli import main
from lit_stallwatch._model.journal import Header, LoopEntry
from lit_stallwatch._model.steps import DEVICE, GC, LOOP, NUMBER, WIDTH, Part
from lit_stallwatch._report.markdown import to_markdown
from lit_stallwatch._store.journal import Journal, split_entries

HOSTILE = "</script><img src=x onerror=alert(1)>`**[a](http://x)"
LEFT = 62  # of the chart's bars, in pixels
LIMIT_MS = 300_000  # only there to end a test that has failed
keeps_our_address = pytest.mark.skipif(
    Version(version("tensorboard")) < Version("2.17"), reason="older TensorBoards drop a tab's part of the address"
)


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("STALLWATCH_BROWSER", ""), "chromium", "chromium-browser", "google-chrome"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("STALLWATCH_BROWSER"), "STALLWATCH_BROWSER names no program"
        pytest.skip("needs Chromium on PATH, or its path in STALLWATCH_BROWSER")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"], timeout=LIMIT_MS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails the test on any console error, dialog or request to the outside."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(LIMIT_MS)

    def keep_local(route):
        if route.request.url.startswith(("file:", "http://127.0.0.1:")):
            return route.continue_()
        problems.append(route.request.url)
        return route.abort()

    page.route("**/*", keep_local)
    page.on(
        "console", lambda message: message.type == "error" and problems.append(message.location["url"] or message.text)
    )
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.problems = problems
    yield page
    page.close()
    # TensorBoard asks for its own fonts without the path prefix.
    assert [problem for problem in problems if "/font-roboto/" not in str(problem)] == []


def show(page, source):
    assert main(["analyze", str(source), "--html", "page.html"]) == 0
    page.goto(Path("page.html").absolute().as_uri())


def new_journal(folder, loops=("train",)):
    journal = Journal(Path(folder, "records/rank0.journal"), Header(0, 1, "2", 0.05, 1))
    for name in loops:
        journal.add(LoopEntry(name, "0", "cpu", False))
    return journal


def add_steps(journal, forward_ms, loop=0):
    values = np.zeros((len(forward_ms), WIDTH), np.float32)
    values[:, LOOP], values[:, DEVICE + Part.FORWARD] = loop, forward_ms
    journal.add_rows(values, [])


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """One TensorBoard's log folder and URL, for tests that each bring runs of their own."""
    logs = tmp_path_factory.mktemp("logs")
    with tensorboard(logs) as url:
        yield logs, url


def open_tab(page, url, run):
    """Without the rest of TensorBoard's page, which takes seconds to load."""
    page.route("**/favicon.ico", lambda route: route.fulfill(status=204))
    page.goto(f"{url}data/plugin_entry.html?name=stallwatch&stallwatch.run={run}")
    return page


def refreshed(tab, selector, text):
    """Waits for a text. The tab refreshes as a reader comes back to it, which spares a test its five seconds."""

    def is_shown():
        tab.locator("nav").evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")
        return tab.locator(selector, has_text=text).count()

    eventually(is_shown)


def test_a_sync_is_shown_with_its_line_its_fix_and_both_timelines(page):
    show(page, DATA / "runs" / "timer_callback")

    assert page.inner_text("h1") == "Syncs leave the GPU idle."
    assert page.locator("#verdict .fixed").count() == 1
    assert "torch.cuda.synchronize()" in page.inner_text(".warning pre.source")
    assert "Event(" in page.inner_text(".warning pre.fix")
    assert page.locator(".warning .track").count() == 4
    page.locator(".track .wait", has_text="waits for the GPU").first.wait_for()
    page.locator(".track .idle", has_text="idle").wait_for()


def test_a_gap_full_of_tiny_kernels_is_not_all_called_idle(page):
    show(page, DATA / "runs" / "launch_bound")  # the GPU works for 1.4 ms of 26.5

    label = page.locator(".track .idle", has_text="ms").first.inner_text()
    assert float(label.split()[1]) == pytest.approx(26.5 - 1.4, abs=0.5)


def test_a_fix_that_saves_no_time_draws_no_shorter_step(page):
    show(page, DATA / "runs" / "kept_outputs")

    assert "Memory on the GPU grows" in page.inner_text("#verdict")
    assert page.locator("#verdict .fixed").count() == 0


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(245, 246, 248)"), ("dark", "rgb(21, 24, 29)")])
def test_a_healthy_job_has_its_harmless_sync_folded_away(page, scheme, background):
    page.emulate_media(color_scheme=scheme)
    show(page, DATA / "runs" / "print_while_compute_bound")

    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
    assert (page.locator(".warning").count(), page.is_visible("pre.source")) == (0, False)
    page.click("#notes summary")
    assert "print(" in page.inner_text("pre.source")


def test_a_million_steps_keep_their_one_spike_and_zoom(page):
    journal = new_journal("run")
    values = np.zeros((1_000_000, WIDTH), np.float32)
    values[:, DEVICE + Part.FORWARD], values[500_123, DEVICE + Part.CHECKPOINT] = 10, 900
    journal.add_rows(values, [])
    show(page, "run")

    (canvas := page.locator("canvas")).scroll_into_view_if_needed()
    box = canvas.bounding_box()
    middle, height = box["x"] + LEFT + (box["width"] - LEFT) / 2, box["y"] + 80
    page.mouse.move(middle - 20, height)
    page.mouse.down()
    page.mouse.move(middle + 20, height)
    page.mouse.up()
    first, last = (int(word.strip(".")) for word in page.inner_text(".readout").split()[1:4:2])
    assert 450_000 < first < 500_123 < last < 550_000
    page.mouse.move(box["x"] + LEFT + (box["width"] - LEFT) * (500_150 - first) / (last + 1 - first), height)
    assert page.inner_text(".readout").startswith("Step 500123")
    assert Path("page.html").stat().st_size < 2e6


def test_ranks_stand_side_by_side(page):
    for rank in range(2):
        Recorder(rank).steps(synced_step).save(f"traces/{rank}.json")
    show(page, "traces")

    assert page.locator("#ranks .row").count() == 2
    assert "No one rank was found to hold the others up" in page.inner_text("#ranks")


def test_names_stay_text_in_the_page_and_in_markdown(page):
    trace = Recorder().steps(synced_step).save()
    trace.write_text(trace.read_text().replace("aten::item", f"aten::{HOSTILE}"))
    show(page, trace)

    assert HOSTILE in page.inner_text(".warning h2")
    page.set_content(markdown(to_markdown(analyse_paths([trace]))))
    assert HOSTILE in page.inner_text("h3 >> nth=0")
    assert page.locator("img, a").count() == 0


@pytest.mark.usefixtures("fake_clock")
def test_the_tab_says_what_to_do_then_follows_a_job_under_a_path_prefix(page):
    Path("logs").mkdir()
    with tensorboard("logs", "--path_prefix=/some/where") as url:
        page.goto(f"{url}#stallwatch")
        tab = page.frame_locator("iframe[src*=stallwatch]")
        tab.locator("#empty", has_text="StallWatch()").wait_for()

        with Watcher(dirpath="logs/live", active=0, device="cpu") as watch:
            list(watch.steps(loader(20, fetch_ms=10)))
            refreshed(tab, "h1", "Data loading sets the pace")
            list(watch.steps(loader(7), loop="validate"))
        refreshed(tab, "#loop", "validate")
        tab.locator("#loop").select_option("validate")
        refreshed(tab, "nav", "7 steps")

        shutil.copytree(DATA / "runs" / "pageable_batch", "logs/recorded")
        refreshed(tab, "#run", "recorded")
        tab.locator("#run").select_option("recorded")
        tab.locator(".warning", has_text="pin_memory=True").wait_for()
        page.goto("about:blank")


def test_the_tab_serves_only_the_runs_that_are_in_its_log_folder_or_linked_from_it():
    shutil.copytree(DATA / "runs" / "timer_callback", "outside")
    shutil.copytree("outside", "logs/inside")
    Path("logs/link").symlink_to(Path("outside").absolute())
    Path("logs/circle").symlink_to(Path("logs").absolute())
    Path("logs/linked/records").mkdir(parents=True)
    Path("logs/linked/records/rank0.journal").symlink_to(Path("outside/records/rank0.journal").absolute())
    Path("logs/report.json").write_text(json.dumps({"someone": "else's"}))

    with tensorboard("logs") as url:
        route = f"{url}data/plugin/stallwatch"
        assert sorted(run["name"] for run in get(f"{route}/runs")["runs"]) == ["inside", "link"]
        for name in ("../outside", "linked", Path("outside").absolute()):
            with pytest.raises(urllib.error.HTTPError, match="404"):
                get(f"{route}/report?run={name}")


def test_opportunities_and_compute_have_their_own_sections(page):
    show(page, DATA / "runs" / "bert")

    assert "Mixed precision" in page.inner_text(".finding h2") and "TF32" in page.inner_text("#opportunities .finding")
    (after,) = page.locator("#verdict .row", has=page.locator(".fixed")).all()
    assert f"-> {after.inner_text().splitlines()[-1]} a step" in page.inner_text("#first")
    assert 'attn_implementation="sdpa"' in page.locator("#opportunities pre.fix").last.inner_text()
    assert all(each in page.inner_text("#compute") for each in ("Linear", "library_jobs.py:113", "47.4 TFLOP/s"))


def test_it_opens_on_the_largest_fix_whichever_loop_that_is_in(page, fake_clock):
    with Watcher(dirpath="run", active=0) as watch:
        for _ in watch.steps(loader(40, fetch_ms=2)):
            sleep(10)
        list(watch.steps(loader(40, fetch_ms=10), "validate"))
    show(page, "run")

    assert page.input_value("#loop") == "validate"
    assert "would cut the run's time by 45%" in page.inner_text("#verdict") and "saves 45%" in page.inner_text(".badge")
    page.select_option("#loop", "train")
    assert page.inner_text("h1") == "Some time is lost to data loading."
    page.reload()
    assert "Fix first: The loop waits for the data loader, in the validate loop" in page.inner_text("#verdict")


def test_each_line_has_its_own_fix_and_a_button_that_copies_it(page):
    page.clock.install(time=0)
    show(page, DATA / "runs" / "graphs")
    page.clock.pause_at(10**6)
    page.evaluate("navigator.clipboard.writeText = async (text) => void (window.copied = text)")

    first, second = page.locator(".warning .site").all()
    second.locator("button").click()

    assert "pin_memory=True" in first.inner_text() and "Drop prog_bar" in second.inner_text()
    assert page.evaluate("window.copied") == 'self.log("loss", loss, prog_bar=False, batch_size=1)'
    page.clock.run_for(1000)
    assert second.locator("button").inner_text() == "Copied"
    page.clock.run_for(1500)
    assert second.locator("button").inner_text() == "Copy"
    page.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP
    second.locator("button").click()
    assert page.evaluate("String(getSelection())") == page.evaluate("window.copied")
    page.click("h1")
    second.locator("del").wait_for()
    assert second.locator("button").inner_text() == "Copy"
    assert page.locator(".warning .track").first.locator(".wait").count() > 0
    assert page.locator(".warning .track").first.locator(".other_wait").count() > 0


@pytest.mark.parametrize(
    ("run", "drawn"),
    [("color_jitter", ".site .computing"), ("bert", "#compute .backward"), ("kept_outputs", "#memory .columns i")],
)
def test_what_a_finding_knows_is_drawn(page, run, drawn):
    show(page, DATA / "runs" / run)

    assert page.locator(drawn).first.bounding_box()["width"] > 1
    assert "training" in page.inner_text("#run-time")


def test_steps_have_the_users_own_numbers_and_a_spike_its_cause(page):
    journal = new_journal("run")
    values = np.zeros((40, WIDTH), np.float32)
    values[:, DEVICE + Part.FORWARD], values[:, NUMBER] = 10, 1 + 500 + np.arange(40) // 2  # resumed, and accumulating
    values[30, DEVICE + Part.FORWARD] += 90
    journal.add_rows(values, [(30, GC, int(Part.FORWARD), 90.0)])
    show(page, "run")

    page.locator(".readout", has_text="Steps 500 to 519.").wait_for()
    width = page.locator("canvas").bounding_box()["width"]
    page.click("canvas", position={"x": LEFT + (width - LEFT) * 30.5 / 40, "y": 80})
    page.reload()

    page.locator(".readout", has_text="Step 515: 100 ms, slow because of garbage collection").wait_for()
    assert page.inner_text("#steps td >> nth=0") == "515"


CUT_OR_FAINT = """() => {
  const light = (css) => {
    const linear = (v) => (v <= 10 ? v / 3294.6 : ((v / 255 + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = css.match(/[0-9.]+/g).map(linear);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return [...document.querySelectorAll("span.piece")].filter((node) => {
    const style = getComputedStyle(node);
    const [a, b] = [light(style.color), light(style.backgroundColor)];
    return node.textContent && (node.scrollWidth > node.clientWidth || Math.max(a / b, b / a) < 4.5);
  }).map((node) => node.className);
}"""

OUT_OF_SIGHT = """(cells) => cells.filter((cell) => {
  const { right, width } = cell.getBoundingClientRect();
  return cell.textContent && (!width || right > innerWidth || cell.scrollWidth > cell.clientWidth + 8);
}).map((cell) => cell.textContent)"""


@pytest.mark.parametrize(
    ("run", "scheme"), [("graphs", "light"), ("graphs", "dark"), ("color_jitter", "dark"), ("bert", "light")]
)
def test_in_a_narrow_window_no_label_or_cell_is_cut_or_faint(page, run, scheme):
    page.set_viewport_size({"width": 420, "height": 800})
    page.emulate_media(color_scheme=scheme)
    show(page, DATA / "runs" / run)
    page.locator("#run-time .piece", has_text="training").wait_for()

    assert page.evaluate(CUT_OR_FAINT) == []
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert page.locator("td").evaluate_all(OUT_OF_SIGHT) == []


@pytest.mark.usefixtures("fake_clock")
@keeps_our_address
def test_with_two_live_runs_the_tab_keeps_its_place_and_says_when_its_server_is_lost(page):
    first, second = (Watcher(dirpath=f"logs/{name}", active=0, device="cpu") for name in "ab")

    def train(watch, steps):
        list(watch.steps(loader(steps, fetch_ms=10)))
        watch.report()

    train(second, 30)
    train(first, 20)
    with tensorboard("logs") as url:
        page.goto(f"{url}?stallwatch.run=a#stallwatch")
        tab = page.frame_locator("iframe[src*=stallwatch]")
        tab.locator("nav", has_text="20 steps").wait_for()
        (canvas := tab.locator("canvas")).drag_to(
            canvas, source_position={"x": LEFT + 4, "y": 80}, target_position={"x": 400, "y": 80}
        )
        zoomed = tab.locator("button", has_text="Show all steps")
        zoomed.wait_for()

        tab.locator("h1").select_text()
        train(first, 5)
        train(second, 30)
        refreshed(tab, "#held", "Newer figures")
        assert tab.locator("h1").evaluate("() => String(getSelection())") == "Data loading sets the pace."
        tab.locator("h1").evaluate("() => getSelection().removeAllRanges()")
        refreshed(tab, "nav", "25 steps")

        page.reload()
        zoomed.wait_for()
        assert (tab.locator("#run").input_value(), "stallwatch.zoom=0-" in page.url) == ("a", True)

    refreshed(tab, "#banner", "may be stale")
    tab.locator("#run").select_option("b")
    tab.locator("h1", has_text="could not be loaded").wait_for()
    page.goto("about:blank")
    with second, first:
        page.problems[:] = [each for each in page.problems if not str(each).startswith(url)]  # its failed requests


def test_the_page_gives_the_throughput(page):
    show(page, DATA / "runs" / "resnet50")

    assert page.inner_text("#throughput") == (
        "Throughput: 1,262 samples a second; 6.2% of the GPU's peak arithmetic in TF32."
    )


RED_COLUMNS = """(canvas) => {
  const { data, width } = canvas.getContext("2d").getImageData(0, 50, canvas.width, 1);
  return [...Array(width).keys()].filter((x) => data[4 * x] > 180 && data[4 * x + 1] < 80);
}"""


@pytest.fixture
def jittery_ms():
    return np.random.default_rng(0).lognormal(0, 0.4, 20_000)


@pytest.mark.parametrize("has_spike", [True, False])
def test_among_jitter_only_a_real_spike_is_red(page, jittery_ms, has_spike):
    jittery_ms[0] = 30_000  # start-up, which must not dwarf it
    jittery_ms[15_000] += 400 * has_spike
    add_steps(new_journal("run"), jittery_ms)
    show(page, "run")
    page.locator(".readout", has_text="Steps 0 to 19999").wait_for()

    red, width = page.locator("canvas").evaluate(RED_COLUMNS), page.locator("canvas").bounding_box()["width"]
    if has_spike:
        assert red and all(x == pytest.approx(LEFT + 0.75 * (width - LEFT), abs=5) for x in red)
    else:
        assert len(red) < width / 50


def test_a_slow_steps_row_selects_it_and_it_stays_selected_at_any_zoom(page, jittery_ms):
    jittery_ms[[17_000, 17_010, 17_011]] = 400, 300, 200  # the last two share a bucket
    add_steps(new_journal("run"), jittery_ms)
    show(page, "run")

    for step, ms in ((17_011, 200), (17_010, 300)):
        page.click(f"#steps tr:has-text('{step}') td >> nth=1")
        assert page.inner_text(".readout").startswith(f"Step {step}: {ms} ms")
        page.click("text=Show all steps")
        page.mouse.move(0, 0)
        assert page.inner_text(".readout").startswith(f"Step {step}: {ms} ms")
    page.reload()
    page.locator(".readout", has_text="Step 17010: 300 ms").wait_for()
    page.press("canvas", "Escape")
    assert page.inner_text(".readout").startswith("Steps 0 to 19999")


@pytest.mark.parametrize(("run", "is_hidden"), [("straggler", False), ("hidden_data_wait", True)])
def test_loading_is_said_to_be_hidden_only_where_a_gpu_hides_it(page, run, is_hidden):
    show(page, DATA / "runs" / run)

    assert ("GPU is busy" in page.inner_text("#steps")) == ("GPU" in page.inner_text("main")) == is_hidden


def test_a_long_validation_is_shown_from_every_loop_and_is_not_called_harmless(page):
    journal = new_journal("run", ("train", "validate"))
    add_steps(journal, [10] * 70)
    add_steps(journal, [10] * 30, loop=1)
    show(page, "run")

    assert page.input_value("#loop") == "train"
    page.click("#verdict >> text=Validation takes 30% of the run")
    assert "Validate less often" in page.inner_text("section.finding")
    assert "armless" not in page.inner_text("main")


def test_an_operator_that_several_lines_call_is_named_once(page):
    show(page, DATA / "runs" / "two_streams")

    rows = [row.split() for row in page.locator("#compute table").last.locator("tr").all_inner_texts()]
    assert [row[0] for row in rows[1:4]] == ["linear", "and", "the"]
    assert (rows[1][-1], rows[2][-2:]) == ("more_workloads.py:72", ["line", "unknown"])


def test_the_tab_keeps_the_readers_place_through_switches_and_refreshes(page, board):
    logs, url = board
    journals = [new_journal(logs / name, ("train", "validate")) for name in ("first", "second")]
    for journal in journals:
        add_steps(journal, [10] * 300)
        add_steps(journal, [1] * 200 + [50] + [1] * 99, loop=1)
    tab = open_tab(page, url, "first")
    readout, show_all = tab.locator(".readout"), tab.locator("button", has_text="Show all steps")

    tab.locator("#loop").select_option("validate")
    tab.locator("#steps td >> nth=0").click()
    tab.locator("#loop").select_option("train")
    assert show_all.is_hidden()
    tab.locator("#loop").select_option("validate")
    assert show_all.is_visible() and "stallwatch.zoom=150-250" in page.url

    tab.locator("#run").select_option("second")
    readout.filter(has_text="Steps 0 to 299").wait_for()
    assert tab.locator("#loop").input_value() == "validate" and "stallwatch.zoom" not in page.url
    tab.locator("#run").select_option("first")
    readout.filter(has_text="Step 200: 50.0 ms").wait_for()

    tab.locator("#steps button.link").focus()
    tab.locator("canvas").hover(position={"x": LEFT + 1, "y": 100})
    add_steps(journals[0], [1] * 20, loop=1)
    refreshed(tab, "nav", "320 steps")
    assert readout.inner_text().startswith("Step 150: 1.0 ms")
    assert tab.locator(":focus").inner_text() == "200"


def test_the_tab_says_when_its_run_is_gone_or_cannot_be_read(page, board):
    logs, url = board
    add_steps(new_journal(logs / "moved"), [10] * 33)
    (logs / "corrupt/records").mkdir(parents=True)
    (logs / "corrupt/records/rank0.journal").write_bytes(b"stallwatch journal 1\n" + b"\xff" * 99)
    tab = open_tab(page, url, "moved")
    tab.locator("nav", has_text="33 steps").wait_for()

    shutil.move(logs / "moved", "elsewhere")
    refreshed(tab, "#banner", "The run moved is no longer under this log folder")
    assert tab.locator("#run").input_value() == "moved" and "33 steps" in tab.locator("nav").inner_text()
    page.reload()
    tab.locator("h1", has_text="There is no run moved").wait_for()

    tab.locator("#run").select_option("corrupt")
    tab.locator("#empty", has_text="damaged from its start").wait_for()
    assert tab.locator("h1").inner_text() == "This run can't be read."


def play(recorded, live):
    """Writes a recorded run again as its job did, and pauses once every rank has added a block of steps."""

    def blocks(journal):
        data, copy = journal.read_bytes(), live / "records" / journal.name
        end = data.index(b"\n") + 1
        for encoded in split_entries(data):
            entry, start, end = msgspec.msgpack.decode(encoded), end, end + 4 + len(encoded)
            if entry["type"] == "WindowEntry":
                trace = Path("raw", entry["name"], f"{journal.stem}.json.gz")
                (live / trace).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(recorded / trace, live / trace)
            with copy.open("ab") as file:
                file.write(data[start if file.tell() else 0 : end])
            if entry["type"] == "Block":
                yield

    (live / "records").mkdir(parents=True)
    yield from zip_longest(*map(blocks, sorted(recorded.glob("records/*.journal"))))


@pytest.mark.parametrize(
    ("run", "ranks", "steps", "headline", "warning"),
    [
        ("timer_callback", 0, [8, 15, 31, 61], "Syncs leave the GPU idle", "torch.cuda.synchronize()"),
        ("straggler", 2, [8, 15, 31, 50], "The ranks spend their time waiting", "Rank 1 holds the other ranks up"),
    ],
)
@keeps_our_address
def test_a_recorded_run_is_followed_as_if_it_were_live(page, board, run, ranks, steps, headline, warning):
    (logs, url), recorded = board, DATA / "runs" / run
    page.goto(f"{url}?stallwatch.run={run}#stallwatch")
    tab = page.frame_locator("iframe[src*=stallwatch]")
    tab.locator("#empty").wait_for()

    for count, _ in zip(steps, play(recorded, logs / run), strict=True):
        refreshed(tab, "nav", f"{count} steps")
        assert f"Steps 0 to {count - 1}." in tab.locator(".readout").inner_text()
        assert tab.locator("#ranks .row").count() == ranks
        assert tab.locator("#ranks .slow", has_text="Rank 1").count() == bool(ranks and count > 10)
        assert tab.locator("#compute").count() == (logs / run / "raw").exists()
        assert not re.search(r"NaN|undefined|null|Infinity|damaged|could not be read", tab.locator("body").inner_text())

    assert headline in tab.locator("h1").inner_text() and warning in tab.locator(".warning").first.inner_text()
    live = tab.locator("#verdict p, .finding p, td, .legend").all_text_contents()
    show(page, recorded)
    assert live == page.locator("#verdict p, .finding p, td, .legend").all_text_contents()


@pytest.mark.parametrize(("run", "first"), [("bert", "Mixed precision"), ("crowded_cpu", "A fused optimizer")])
def test_fix_first_is_the_largest_saving_though_it_is_no_warning(page, run, first):
    show(page, DATA / "runs" / run)

    assert page.inner_text("#first").startswith(f"Fix first: {first}.")
    assert "All fixed" not in page.inner_text("#verdict")


@pytest.mark.parametrize(("leaks", "title"), [(False, "First fix"), (True, "Second fix")])
def test_the_bar_is_named_for_the_fix_that_it_shows(page, fake_clock, monkeypatch, leaks, title):
    resident = itertools.count(1 << 28, leaks << 28)
    monkeypatch.setattr("lit_stallwatch._record.probes.memory.resident_bytes", lambda _: next(resident))
    with Watcher(dirpath="run", active=0) as watch:
        for _ in watch.steps(loader(70, fetch_ms=10)):
            sleep(10)
    show(page, "run")

    assert page.inner_text("#first").startswith("Fix first: Memory" if leaks else "Fix first: The loop waits")
    bar = page.locator("#verdict .row", has=page.locator(".fixed")).first
    assert bar.inner_text().startswith(title)
    assert not leaks or "data loader" in bar.locator(".fixed").get_attribute("title")


def test_waiting_for_other_ranks_is_drawn_apart_from_backward(page):
    show(page, DATA / "runs" / "straggler")

    titles = [each.get_attribute("title") for each in page.locator("#ranks .row").first.locator(".piece").all()]
    assert "communication: 32.9 ms" in titles
