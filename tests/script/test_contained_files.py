"""A cut run sees its files as it would under `python`, and leaves them as they were."""

import ctypes
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from contained import KERNELS, contained, tree, use_kernel
from jobs import ROOT

from lit_stallwatch._script.contain.native_files import OPENERS

# Does random things to a few paths, and prints what came of each and all that it then sees.
RANDOM_WORK = """
import glob, io, os, pathlib, random, shutil, sys, tempfile, warnings

warnings.filterwarnings("ignore", ".*use of fork")

random.seed(int(sys.argv[1]))
top = os.getcwd()

def path():
    return os.path.join(*random.choices(["a", "b", "c", "f", "g", "link"], k=random.choice([1, 1, 2, 2, 3])))

def write(mode, opener=open):
    with opener(path(), mode) as file:
        file.write(b"%d" % random.randrange(100))

def replace_safely():
    with tempfile.NamedTemporaryFile(dir=random.choice([".", None]), delete=False) as file:
        file.write(b"new")
    try:
        os.replace(file.name, path())
    except OSError:
        os.remove(file.name)
        raise

def rename():
    old, new = path(), path()
    os.rename(old, new)

def from_inside():
    try:
        os.chdir(path())
        pathlib.Path("f").write_text(os.path.relpath(os.getcwd(), top))
        return sorted(os.listdir("..")) if os.getcwd() != top else None
    finally:
        os.chdir(top)

def from_a_child():
    if not (child := os.fork()):
        try:
            pathlib.Path("g").write_text("child")
        finally:
            os._exit(0)
    os.waitpid(child, 0)

work = [
    lambda: write("wb"), lambda: write("ab"), lambda: write("xb"), lambda: write("r+b"), lambda: write("w", io.FileIO),
    lambda: os.mkdir(path()), lambda: os.makedirs(path(), exist_ok=True), lambda: os.remove(path()),
    lambda: os.rmdir(path()), lambda: shutil.rmtree(path()), rename, rename, lambda: shutil.copy2(path(), path()),
    lambda: os.symlink(random.choice("abf"), path()), lambda: os.truncate(path(), 1), lambda: os.chmod(path(), 0o750),
    lambda: pathlib.Path(path()).touch(), lambda: tempfile.NamedTemporaryFile(dir=".").close(),
    lambda: sorted(glob.glob("*/*")), lambda: sorted(map(str, pathlib.Path().glob("[abc]*/f"))),
    lambda: pathlib.Path(path()).read_bytes(), lambda: os.access(path(), os.R_OK),
    lambda: os.path.relpath(os.path.realpath(path())), replace_safely, from_inside, from_a_child,
]
for _ in range(150):
    number = random.randrange(len(work))
    try:
        print(number, work[number]())
    except OSError:
        print(number, "fails")
    for folder, folders, files in sorted(os.walk(".")):
        for each in sorted(pathlib.Path(folder, name) for name in folders + files):
            print(" ", each, each.readlink() if each.is_symlink() else each.is_file() and each.read_bytes())
"""
USUAL_WRITERS = """
import dbm, gzip, importlib.util, logging, os, pickle, sqlite3, subprocess, sys, tarfile, zipfile
import numpy, pandas, pyarrow.csv, pyarrow.feather, pyarrow.parquet, safetensors.torch, tokenizers, torch
from torch.utils.tensorboard import SummaryWriter

model, x, table = torch.nn.Linear(2, 1), torch.ones(1, 2), pyarrow.table({"y": [7]})
for folder in ("old", "new/deep"):
    os.makedirs(folder, exist_ok=True)
    at = lambda name: f"{folder}/{name}"
    torch.save(x, at("torch"))
    assert torch.load(at("torch"), mmap=True).equal(x)
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        torch.jit.save(torch.jit.script(model), at("jit"))
        assert torch.jit.load(at("jit"))(x) == model(x)
    torch.export.save(torch.export.export(model, (x,)), at("export.pt2"))
    assert torch.export.load(at("export.pt2")).module()(x) == model(x)
    safetensors.torch.save_file({"x": x}, at("safetensors"))
    assert safetensors.torch.load_file(at("safetensors"))["x"].equal(x)
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(at("tokenizer"))
    assert tokenizers.Tokenizer.from_file(at("tokenizer")).get_vocab() == {"a": 0}
    numpy.arange(3).tofile(at("numpy"))
    assert numpy.fromfile(at("numpy"), int).sum() == 3
    pyarrow.parquet.write_table(table, at("parquet"))
    pyarrow.feather.write_feather(table, at("feather"))
    pyarrow.csv.write_csv(table, at("csv"))
    table.to_pandas().to_parquet(at("pandas"))
    assert pyarrow.parquet.read_table(at("parquet")) == pyarrow.feather.read_table(at("feather")) == table
    assert pyarrow.csv.read_csv(at("csv")) == table and pandas.read_parquet(at("pandas")).y[0] == 7
    with pyarrow.fs.LocalFileSystem().open_output_stream(at("stream")) as stream:
        stream.write(b"new")
    assert open(at("stream")).read() == "new"
    if importlib.util.find_spec("h5py"):  # it has no wheel for the newest Python
        import h5py
        with h5py.File(at("hdf5"), "w") as file:
            file["x"] = 7
        assert h5py.File(at("hdf5"))["x"][()] == 7
    with sqlite3.connect(at("sqlite")) as database:
        database.execute("create table if not exists runs (x)").execute("insert into runs values (7)")
    rows = sqlite3.connect(f"file:{at('sqlite')}?mode=ro", uri=True).execute("select * from runs").fetchall()
    assert rows == [(1,)] * (folder == "old") + [(7,)]
    tarfile.open(at("tar"), "w").close()
    logging.FileHandler(at("log")).emit(logging.makeLogRecord({"msg": "more"}))
    assert open(at("log")).read() == "good" * (folder == "old") + "more\\n"
    SummaryWriter(folder).close()
    subprocess.run([sys.executable, "-c", "open('child', 'w').write(open('log').read())"], cwd=folder, check=True)
    assert open(at("child")).read().endswith("more\\n")
assert pickle.loads(pickle.dumps(os.stat)) is os.stat
"""
WRITTEN = [
    "torch",
    *(["jit"] if hasattr(torch.jit, "script") else []),
    "export.pt2",
    "safetensors",
    "tokenizer",
    "numpy",
    "parquet",
    "feather",
    "csv",
    "pandas",
    "stream",
    *(["hdf5"] if find_spec("h5py") else []),
    "tar",
    "log",
    "child",
]
UNKNOWN_WRITER = """
import ctypes
c = ctypes.CDLL(None)
descriptor = c.open(b"best.pt", 0o1001)
c.write(descriptor, b"bad", 3)
print(descriptor > 0, open("best.pt").read())
"""


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    use_kernel(request.param, monkeypatch)
    return request.param


@pytest.mark.parametrize("seed", range(6))
def test_random_work_on_files_goes_as_under_python(kernel, seed, monkeypatch):
    for name in ("f", "a/f", "a/g", "a/b/f", "b/c/g"):
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(name)
    Path("project/link").symlink_to("a")
    shutil.copytree("project", "twin", symlinks=True)
    expected = subprocess.check_output([sys.executable, "-c", RANDOM_WORK, str(seed)], cwd="twin", text=True)
    monkeypatch.chdir("project")
    before = tree()

    run = contained(RANDOM_WORK, str(seed))

    assert run.lines == expected.splitlines()
    assert tree() == before


@pytest.mark.parametrize("kernel", ["overlay,landlock", "landlock", "none"], indirect=True)
def test_the_usual_writers_read_back_what_they_wrote(kernel):
    Path("old").mkdir()
    for name in WRITTEN:
        Path("old", name).write_text("good")
    with sqlite3.connect("old/sqlite") as database:
        database.execute("create table runs (x)").execute("insert into runs values (1)")
    before = tree()

    run = contained(USUAL_WRITERS)

    assert run.status == 0, "\n".join(run.lines)
    assert tree() == before and set(WRITTEN) < set(run.written)


def test_each_guarded_function_is_still_in_its_library():
    import pkgutil

    installed = [each.name for each in OPENERS if find_spec(each.name.split(":")[0].split(".")[0])]

    assert len(installed) > 20 and all(callable(pkgutil.resolve_name(name)) for name in installed)


@pytest.mark.parametrize(("kernel", "sees"), [("overlay", "True bad"), ("landlock", "False good")], indirect=["kernel"])
def test_the_kernel_holds_for_code_that_we_know_nothing_of(kernel, sees):
    Path("best.pt").write_text("good")

    assert (contained(UNKNOWN_WRITER).lines, Path("best.pt").read_text()) == ([sees], "good")


def test_a_folder_elsewhere_is_kept_too(kernel):
    elsewhere = Path(f"/dev/shm/stallwatch-test-{os.getpid()}")
    if not elsewhere.parent.is_dir():
        pytest.skip("needs a second file system")
    elsewhere.mkdir()
    try:
        (elsewhere / "best.pt").write_text("good")
        Path("out").symlink_to(elsewhere)

        run = contained(
            "import os\nopen('new', 'w').write('bad')\nos.replace('new', 'out/best.pt')\nprint(*open('out/best.pt'))"
        )

        assert (run.lines, (elsewhere / "best.pt").read_text(), os.listdir()) == (["bad"], "good", ["out"])  # noqa: PTH208
    finally:
        shutil.rmtree(elsewhere)


@pytest.mark.parametrize(
    "command",
    [
        "tar cf best.pt new.pt",
        "echo bad > best.pt",
        "true && truncate -s0 best.pt",
        "A=1 sh -c 'cat new.pt | tee best.pt'",
        "./save",
    ],
)
def test_another_programs_write_is_put_aside_or_never_made(kernel, command):
    Path("best.pt").write_text("good")
    Path("new.pt").write_text("bad")
    Path("save").write_text("#!/bin/sh\ncat new.pt >best.pt")
    Path("save").chmod(0o755)

    run = contained(f"import os\nos.system({command!r})\nprint(os.path.exists('best.pt') and open('best.pt').read(4))")

    assert Path("best.pt").read_text() == "good"
    if "overlay" in kernel:
        assert (run.status, run.refused) == (0, None) and "good" not in run.lines
    elif (kernel, command) != ("landlock", "./save"):
        assert run.refused.startswith(f"it runs `{command}`") and not run.lines


@pytest.mark.parametrize(
    ("start", "needs_the_kernel"),
    [
        ("subprocess.run([sys.executable, '-c', code], env={'PYTHONPATH': os.pathsep.join(sys.path)})", False),
        ("subprocess.run([sys.executable, '-I', '-c', code])", True),
        ("os.environ['PYTHONPATH'] = os.pathsep.join(sys.path); os.system(f'{sys.executable} -c {code!r}')", False),
        ("os.system(f'PYTHONPATH=. {sys.executable} -c {code!r}')", True),
        ("os.execlp('gzip', 'gzip', 'best.pt')", True),
    ],
    ids=["own environment", "isolated", "a new path", "a path in the shell", "exec"],
)
def test_no_way_of_starting_a_program_gets_past_the_guards(start, needs_the_kernel, monkeypatch):
    use_kernel("none", monkeypatch)
    Path("best.pt").write_text("good")

    run = contained(f'import os, subprocess, sys\ncode = \'open("best.pt", "w")\'\n{start}')

    assert (Path("best.pt").read_text(), bool(run.refused)) == ("good", needs_the_kernel)
    assert ("best.pt" in run.written) != needs_the_kernel


def test_the_simplest_commands_on_files_work_with_no_overlay_too(kernel):
    Path("old").mkdir()
    Path("old/best.pt").write_text("good")
    before = tree()
    commands = "mkdir -p old out/a && cp -r old out && mv old/best.pt out/a && touch out/b && rm -rf old missing"

    run = contained(f"import glob, os\nprint(os.system({commands!r}), *sorted(glob.glob('**', recursive=True)))")

    assert (run.lines, tree()) == (["0 out out/a out/a/best.pt out/b out/old out/old/best.pt"], before)


def test_a_module_that_the_run_has_written_can_be_imported(kernel):
    Path("old.py").write_text("RATE = 1")
    code = "import shutil, sys\nsys.path.insert(0, '.')\nimport old\nshutil.copy('old.py', 'new.py')\nimport new"

    assert contained(f"{code}\nprint(new.RATE)").lines == ["1"]


def test_a_program_that_only_reads_is_run(kernel):
    code = "import os, subprocess\nos.system('ls 2>/dev/null | wc -l >&2')\nsubprocess.run(['uname', '-s'])"

    run = contained(code)

    assert (run.status, run.refused, run.lines[0].strip()) == (0, None, "0")


@pytest.mark.parametrize(("first", "is_refused"), [("r", True), ("r+", False)])
def test_a_map_that_would_go_stale_stops_the_run(kernel, first, is_refused):
    Path("labels").write_bytes(b"\1")
    code = f"import numpy\na, b = numpy.memmap('labels', mode={first!r}), numpy.memmap('labels')\nb[0] = 2\nprint(a[0])"

    run = contained(code)

    assert (run.lines, Path("labels").read_bytes()) == ([] if is_refused else ["2"], b"\1")
    assert ("labels while it has that mapped" in (run.refused or "")) == is_refused


def test_a_file_that_is_too_large_to_copy_stops_the_run(kernel):
    with Path("dataset").open("wb") as sparse:
        sparse.truncate(shutil.disk_usage(".").total)

    run = contained("open('dataset').read(1)\nprint('read', flush=True)\nopen('dataset', 'r+')")

    assert run.lines == ["read"] and "no room to copy" in run.refused


def test_a_librarys_cache_is_filled_as_usual_but_not_what_lies_beside_it(kernel, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)

    contained("open('hf/hub/model', 'w')\nopen('hf/mine.pt', 'w')")

    assert (Path("hf/hub/model").exists(), Path("hf/mine.pt").exists()) == (True, False)


def test_temporary_files_work_for_sockets_and_the_usual_folder_shows_through(kernel, monkeypatch, tmp_path):
    (usual := tmp_path / ("long" * 10)).mkdir()
    (usual / "data").write_text("good")
    (usual / "run" / "old").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(usual))
    code = """
import multiprocessing.connection, os, shutil, tempfile
multiprocessing.connection.Listener(family="AF_UNIX").close()
print(open(f"{tempfile.gettempdir()}/data").read())
open(f"{tempfile.gettempdir()}/data", "w")
shutil.rmtree(f"{tempfile.gettempdir()}/run")
os.mkdir(f"{tempfile.gettempdir()}/run")
"""
    assert (contained(code).lines, (usual / "data").read_text()) == (["good"], "good")
    assert (usual / "run" / "old").exists()


def test_a_local_servers_socket_still_answers(kernel):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{folder}/socket")
        server.listen()

        assert contained(f"import socket\nprint(socket.socket(socket.AF_UNIX).connect_ex({path!r}))").lines == ["0"]


def test_the_overlay_needs_no_privileges(monkeypatch):
    use_kernel("overlay", monkeypatch)
    if os.geteuid():
        pytest.skip("every other test shows this, for a user who isn't root")
    Path("best.pt").write_text("good")
    drop_from_bounding_set, right_to_mount = 24, 21
    code = f"from contained import contained; print(*contained({UNKNOWN_WRITER!r}).lines)"

    seen = subprocess.check_output(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        preexec_fn=lambda: ctypes.CDLL(None).prctl(drop_from_bounding_set, right_to_mount, 0, 0, 0),
    )

    assert (seen, Path("best.pt").read_text()) == (b"True bad\n", "good")
