"""Has libraries that open files in C use the cut run's view. They need it only where the kernel gives no overlay."""

import os
import posix
import re
from functools import partial
from typing import Any, NamedTuple

from lit_stallwatch._script.contain.view import View
from lit_stallwatch._torch.patches import Original, patch


class Argument(NamedTuple):
    position: int  # that of a method counts `self`
    keyword: str = ""

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any], default: Any = None) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.keyword, default)


class Opener(NamedTuple):
    name: str
    path: Argument
    mode: str  # as `open` takes it
    mode_from: Argument | None = None  # where the call may give another: a mode, or whether it writes


OPENERS = [
    Opener("torch:_C.PyTorchFileWriter.__init__", Argument(1), "w"),  # of torch.save and torch.export.save
    Opener("torch:_C.PyTorchFileReader.__init__", Argument(1), "r"),
    Opener("torch:_C.ScriptModule.save", Argument(1, "filename"), "w"),
    Opener("torch:_C.ScriptModule._save_for_mobile", Argument(1, "filename"), "w"),
    Opener("torch:_C.ScriptFunction.save", Argument(1, "filename"), "w"),
    Opener("torch:_C.import_ir_module", Argument(1), "r"),
    Opener("torch:_C._autograd._ProfilerResult.save", Argument(1), "w"),
    Opener("torch:_C._distributed_c10d.FileStore.__init__", Argument(1, "file_name"), "r+"),
    Opener("torch:UntypedStorage.from_file", Argument(0, "filename"), "r", Argument(1, "shared")),
    Opener("torch:from_file", Argument(0, "filename"), "r", Argument(1, "shared")),
    Opener("torchvision.io.image:write_file", Argument(0, "filename"), "w"),
    Opener("torchvision.io.image:read_file", Argument(0, "path"), "r"),
    Opener("safetensors:serialize_file", Argument(1, "filename"), "w"),
    Opener("safetensors:safe_open", Argument(0, "filename"), "r"),
    Opener("tokenizers:Tokenizer.save", Argument(1, "path"), "w"),
    Opener("tokenizers:Tokenizer.from_file", Argument(0, "path"), "r"),
    Opener("tokenizers:Tokenizer.train", Argument(1, "files"), "r"),
    *(Opener(f"tokenizers.models:{kind}", Argument(0, "vocab"), "r") for kind in ("BPE", "WordPiece", "WordLevel")),
    Opener("tokenizers.models:BPE", Argument(1, "merges"), "r"),
    Opener("tokenizers:models.Model.save", Argument(1, "folder"), "w"),
    Opener("sentencepiece:SentencePieceProcessor.LoadFromFile", Argument(1), "r"),
    Opener("pyarrow.lib:_stringify_path", Argument(0), "r"),  # of its readers
    Opener("pyarrow.fs:_stringify_path", Argument(0), "r"),
    Opener("pyarrow:OSFile", Argument(0, "path"), "r", Argument(1, "mode")),
    Opener("pyarrow:memory_map", Argument(0, "path"), "r", Argument(1, "mode")),
    Opener("pyarrow:output_stream", Argument(0, "source"), "w"),
    Opener("pyarrow.ipc:RecordBatchFileWriter.__init__", Argument(1, "sink"), "w"),
    Opener("pyarrow.ipc:RecordBatchStreamWriter.__init__", Argument(1, "sink"), "w"),
    Opener("pyarrow.parquet:ParquetWriter.__init__", Argument(1, "where"), "w"),
    Opener("pyarrow.dataset:write_dataset", Argument(1, "base_dir"), "w"),
    Opener("pyarrow.feather:write_feather", Argument(1, "dest"), "w"),
    Opener("pyarrow.orc:ORCWriter.__init__", Argument(1, "where"), "w"),
    Opener("pyarrow.csv:write_csv", Argument(1, "output_file"), "w"),
    Opener("pyarrow.csv:CSVWriter", Argument(0, "sink"), "w"),
    *(Opener(f"polars:DataFrame.write_{kind}", Argument(1, "file"), "w") for kind in ("csv", "parquet", "ipc")),
    *(Opener(f"polars:read_{kind}", Argument(0, "source"), "r") for kind in ("csv", "parquet", "ipc")),
    Opener("h5py:File.__init__", Argument(1, "name"), "r", Argument(2, "mode")),
    Opener("cv2:imwrite", Argument(0, "filename"), "w"),
    Opener("cv2:imread", Argument(0, "filename"), "r"),
    Opener("cv2:VideoWriter", Argument(0, "filename"), "w"),
    Opener("soundfile:SoundFile.__init__", Argument(1, "file"), "r", Argument(2, "mode")),
    Opener("_dbm:open", Argument(0), "r", Argument(1)),
    Opener("_gdbm:open", Argument(0), "r", Argument(1)),
]
_URL = re.compile(r"\w+://")
_SQLITE_URI = re.compile(r"file:(?://)?([^?]*)(.*)")


class NativeFiles:
    def __init__(self, view: View) -> None:
        self._view = view

    def start(self) -> None:
        for opener in OPENERS:
            patch(opener.name, partial(self._open, opener))
        patch("pyarrow.fs:LocalFileSystem", self._make_arrows_file_system)
        for name in ("sqlite3:connect", "sqlite3.dbapi2:connect"):
            patch(name, self._open_sqlite)
        for name in ("lmdb:open", "lmdb:Environment"):
            patch(name, self._open_lmdb)

    def _open(self, opener: Opener, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        mode = (opener.mode_from and opener.mode_from.of(args, kwargs)) or opener.mode
        given, (position, keyword) = opener.path.of(args, kwargs), opener.path
        at = self._redirected(given, "r+" if mode is True else str(mode))
        if position < len(args):
            args = (*args[:position], at, *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = at
        return original(*args, **kwargs)

    def _redirected(self, given: Any, mode: str) -> Any:
        if type(given) is list:
            return [self._redirected(each, mode) for each in given]
        if not (isinstance(given, str | os.PathLike) and (path := os.fsdecode(given))):
            return given
        only_reads = mode.strip("bt") == "r"
        if _URL.match(path):
            return given if only_reads else self._view.refuse(f"it would write to {path}, from C code.")
        if not only_reads:
            return self._view.to_write(os.path.expanduser(path), keeps_content=mode.strip("bt+") != "w")
        if self._view.may_differ_at(path) and os.path.exists(path):
            return self._view.to_read(path)
        # What the view lacks may be a pattern or a name within an archive, or else a file that the run has removed.
        was_removed = self._view.may_differ_at(path) and posix.access(path, os.F_OK)
        return self._view.aside.files + os.path.abspath(path) if was_removed else given

    def _make_arrows_file_system(self, make: Original, *args: Any, **kwargs: Any) -> Any:
        """Arrow lists, writes and removes through it, and lets one that is written in Python take its place."""
        if self._view.find(".").is_direct:
            return make(*args, **kwargs)
        import fsspec
        from pyarrow import fs

        return fs.PyFileSystem(fs.FSSpecHandler(fsspec.filesystem("file")))

    def _open_sqlite(self, connect: Original, database: Any, *args: Any, **kwargs: Any) -> Any:
        uri = _SQLITE_URI.fullmatch(os.fsdecode(database))
        path, options = uri.groups() if uri else (os.fsdecode(database), "")
        if path in ("", ":memory:") or "mode=memory" in options:
            return connect(database, *args, **kwargs)
        only_reads = "mode=ro" in options or "immutable=1" in options
        if not only_reads and os.path.exists(f"{path}-wal"):  # it holds the latest changes
            self._view.to_write(f"{path}-wal")
        at = self._redirected(path, "r" if only_reads else "r+")
        return connect(f"file:{at}{options}" if uri else at, *args, **kwargs)

    def _open_lmdb(self, open_folder: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Even a reader writes to the lock file beside the data, unless it takes no lock."""
        has_folder, only_reads = kwargs.get("subdir", True), kwargs.get("readonly", False)
        if has_folder and not only_reads:
            os.makedirs(path, exist_ok=True)
        data = self._redirected(os.path.join(path, "data.mdb") if has_folder else path, "r" if only_reads else "r+")
        options = kwargs | {"lock": False} if only_reads else kwargs
        return open_folder(os.path.dirname(data) if has_folder else data, *args, **options)
