"""A cut run may download, and publishes nothing. Every server here is a mock on localhost."""

import http.server
import os
import shutil
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from contained import contained, tree, use_kernel

from lit_stallwatch._script.contain.publishing import publishes
from lit_stallwatch._script.contain.uploaders import uploads

CLIENTS = """
import asyncio, socket, sys, urllib.request
import aiohttp, httpx, requests

url = sys.argv[1]

async def with_aiohttp(method, path):
    async with aiohttp.ClientSession() as session, session.request(method, url + path, data=b"x", ssl=False) as answer:
        return await answer.read()

async def with_async_httpx(method, path):
    async with httpx.AsyncClient(verify=False) as client:
        return (await client.request(method, url + path, content=b"x")).content

def with_urllib(method, path):
    import ssl
    request = urllib.request.Request(url + path, b"x", method=method)
    return urllib.request.urlopen(request, context=ssl._create_unverified_context()).read()

session = requests.Session()
for send in (
    with_urllib,
    lambda method, path: session.request(method, url + path, data=b"x", verify=False).content,
    lambda method, path: httpx.request(method, url + path, content=b"x", verify=False).content,
    lambda *request: asyncio.run(with_aiohttp(*request)),
    lambda *request: asyncio.run(with_async_httpx(*request)),
):
    for request in ("GET /model", "PUT /bucket/a", "POST /api/runs", "DELETE /a", "POST /api/models/m/paths-info/main"):
        try:
            print("got", send(*request.split()) == b"content")
        except Exception:
            print("refused")
"""
HUB = """
import huggingface_hub as hub
repository = hub.create_repo("me/model", exist_ok=True).repo_id
hub.upload_file(path_or_fileobj=b"weights", path_in_repo="model.bin", repo_id=repository)
open("config.json", "w").write("{}")
hub.upload_folder(folder_path=".", repo_id="me/model")
"""
TRACKERS = """
import mlflow, sys, wandb
mlflow.set_tracking_uri(sys.argv[1])
with mlflow.start_run():
    mlflow.log_metric("loss", 1)
wandb.init(mode="online").log({"loss": 1})
print("logged", flush=True)
wandb.agent("me/project/sweep", lambda: None)
"""
# Its store is a folder that no guard on files would see, as it is reached through a cache of torch's.
OBJECT_STORE = """
import os, fsspec, fsspec.implementations.local, torch
from lightning.fabric.plugins import TorchCheckpointIO

class Store(fsspec.AbstractFileSystem):
    protocol, top = "store", os.environ["TORCH_EXTENSIONS_DIR"]
    def _open(self, path, mode="rb", **_):
        return open(f"{self.top}/{path}", mode)
    def ls(self, path, detail=True, **_):
        found = fsspec.filesystem("file").ls(f"{self.top}/{self._strip_protocol(path)}", detail=True)
        found = [each | {"name": os.path.relpath(each["name"], self.top)} for each in found]
        return found if detail else [each["name"] for each in found]
    def rm(self, path, *_, **__):
        os.remove(f"{self.top}/{self._strip_protocol(path)}")
    def pipe_file(self, path, *_, **__):
        open(f"{self.top}/straight-to-the-store", "w")
    put_file = mkdirs = pipe_file

fsspec.register_implementation("store", Store)
files, checkpoints = fsspec.filesystem("store"), TorchCheckpointIO()
print(files.cat("store://run/old.ckpt"))
for name in ("new", "last"):
    checkpoints.save_checkpoint({"step": 1}, f"store://run/{name}.ckpt")
checkpoints.remove_checkpoint("store://run/old.ckpt")
files.put(__file__, "store://run/code.py")
files.pipe("store://notes/note", b"new")
files.get("store://notes/note", "fetched")
assert open("fetched").read() == "new"
print(checkpoints.load_checkpoint("store://run/last.ckpt"), sorted(files.ls("store://run", detail=False)))
"""


class Recorder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.server.requests.append(f"{self.command} {self.path}")
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\ncontent")

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(request, monkeypatch, tmp_path_factory):
    mock, scheme = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder), getattr(request, "param", "http")
    if scheme == "https":
        key = tmp_path_factory.mktemp("tls") / "key.pem"
        make = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout {key} -out {key}.crt"
        subprocess.run(make.split(), check=True, capture_output=True)
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(f"{key}.crt", key)
        mock.socket = context.wrap_socket(mock.socket, server_side=True)
    mock.requests, mock.url = [], f"{scheme}://127.0.0.1:{mock.server_port}"
    mock.handle_error = lambda *_: None  # a refused client hangs up
    for name in ("HF_ENDPOINT", "WANDB_BASE_URL"):
        monkeypatch.setenv(name, mock.url)
    for name, value in {"no_proxy": "127.0.0.1", "HF_TOKEN": "mock", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    threading.Thread(target=mock.serve_forever, daemon=True).start()
    yield mock
    mock.shutdown()


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
def test_every_client_downloads_and_none_publishes(server):
    run = contained(CLIENTS, server.url)

    answered, refused = (["got True", *[result] * 3, "got True"] for result in ("got False", "refused"))
    assert [line for line in run.lines if line.startswith(("got", "refused"))] == answered * 3 + refused * 2
    assert server.requests == ["GET /model", "POST /api/models/m/paths-info/main"] * 5
    assert run.held_back == [f"a {each} to 127.0.0.1:{server.server_port}" for each in ("PUT", "POST", "DELETE")]


def test_a_script_that_pushes_to_the_hub_goes_on(server):
    run = contained(HUB)

    assert (run.status, [each for each in server.requests if not each.startswith("GET")]) == (0, []), "\n".join(
        run.lines
    )


def test_trackers_are_switched_off_and_a_sweep_is_not_joined(server):
    run = contained(TRACKERS, server.url)

    assert ("logged" in run.lines, server.requests, os.listdir()) == (True, [], [])  # noqa: PTH208
    assert "W&B sweep" in run.refused


def test_checkpoints_in_an_object_store_are_put_aside(monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(Path("store").absolute()))
    Path("store/run").mkdir(parents=True)
    for name in ("old", "last"):
        Path(f"store/run/{name}.ckpt").write_text("good")
    before = tree()

    run = contained(OBJECT_STORE)

    assert [line for line in run.lines if "weights_only" not in line][-2:] == [
        "b'good'",
        "{'step': 1} ['run/code.py', 'run/last.ckpt', 'run/new.ckpt']",
    ]
    assert tree() == before and set(run.written) == {"code.py", "last.ckpt", "new.ckpt", "note", "fetched"}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("kernel", ["overlay", "landlock"])
def test_another_programs_upload_is_held_back_inside_a_shell_script_too(server, kernel, monkeypatch):
    use_kernel(kernel, monkeypatch)
    Path("sync.sh").write_text(f"curl -s {server.url}/data && curl -sT sync.sh {server.url}/model")

    run = contained("import subprocess\nsubprocess.run(['sh', 'sync.sh'], check=True)\nprint()")

    assert (run.lines, server.requests, run.held_back) == (["content"], ["GET /data"], ["an upload by curl"])


@pytest.mark.parametrize(
    ("request_line", "is_held_back"),
    [
        ("POST https://hub.example/api/datasets/me/data/paths-info/main", False),
        ("POST https://hub.example/me/data.git/info/lfs/objects/batch", False),
        ("POST https://hub.example/me/code.git/git-upload-pack", False),
        ("POST https://login.example/oauth2/v2.0/token", False),
        ("POST https://data.example/v1/datasets.DatasetApiService/DownloadDataset", False),
        ("POST https://sts.eu-west-1.amazonaws.com/", False),
        ("PUT http://credentials.example/latest/api/token", False),
        ("POST https://rewards.example/score", False),
        ("POST https://hub.example/api/models/me/token/commit/main", True),
        ("POST https://hub.example/api/repos/create", True),
        ("POST https://hub.example/me/code.git/git-receive-pack", True),
        ("POST https://store.example/bucket/search/model.pt?uploads", True),
        ("POST https://tracker.example/api/get-or-create", True),
        ("POST https://chat.example/services/T0/B0/secret", True),
        ("PUT https://store.example/bucket/token", True),
    ],
)
def test_which_requests_only_read(request_line, is_held_back, monkeypatch):
    monkeypatch.setenv("STALLWATCH_ALLOW_POST", "https://rewards.example/")

    assert publishes(*request_line.split()) == is_held_back


@pytest.mark.parametrize(
    ("command", "is_held_back"),
    [
        ("aws s3 cp s3://bucket/data . --region west", False),
        ("aws s3 ls s3://bucket", False),
        ("gsutil -m rsync -r gs://bucket/data data", False),
        ("rsync -a data/ /scratch/data", False),
        ("git clone https://code.example/a", False),
        ("wget https://data.example/a.zip", False),
        ("aws s3 sync out s3://bucket/out --acl private", True),
        ("aws s3 cp --recursive out s3://bucket/out", True),
        ("aws s3 rm s3://bucket/old.pt", True),
        ("scp last.pt host:runs/", True),
        ("git -C out push origin main", True),
        ("curl -X POST https://chat.example/hook", True),
        ("wget --post-file=last.pt https://store.example/in", True),
    ],
)
def test_which_commands_upload(command, is_held_back):
    program, *arguments = command.split()

    assert uploads(program, arguments) == is_held_back
