"""A file as UTF-8 chunks, however it was saved."""

import codecs
import json
import zlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from lit_stallwatch._errors import StallWatchError

CHUNK_BYTES = 128 << 10  # so that a chunk's events stay in the processor's cache
MAX_UNPACKED_BYTES = 64 << 30  # far above any trace that the profiler can write
MAX_PACKING = 300  # real traces pack 10 to 30 times
_ALWAYS_UNPACKED_BYTES = 128 << 20  # however well they pack
_GZIP = b"\x1f\x8b"

Progress = Callable[[Path, float], None]


def read_chunks(path: Path, progress: Progress | None = None) -> Generator[bytes, None, None]:
    """Ends early, without an error, where gzip data is cut short or damaged: the JSON then shows the cut."""
    size = path.stat().st_size
    with path.open("rb") as file:
        packed = file.peek(2)[:2] == _GZIP
        chunks = _unpack(file) if packed else iter(lambda: file.read(CHUNK_BYTES), b"")
        total = 0
        for chunk in _as_utf8(chunks):
            total += len(chunk)
            if total > MAX_UNPACKED_BYTES:
                raise StallWatchError(f"{path} holds over {MAX_UNPACKED_BYTES >> 30} GiB. Record fewer steps.")
            if packed and total > max(_ALWAYS_UNPACKED_BYTES, MAX_PACKING * file.tell()):
                raise StallWatchError(f"{path} unpacks to over {MAX_PACKING} times its size, which no trace does.")
            if progress and size:
                progress(path, file.tell() / size)
            yield chunk


def starts_like_json(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return start.startswith(_GZIP) or b"".join(_as_utf8(iter([start]))).lstrip()[:1] in (b"{", b"[")


def _unpack(file: BinaryIO) -> Iterator[bytes]:
    # gzip.GzipFile would lose what it had unpacked in the read that meets the damage.
    unpacker, data = zlib.decompressobj(wbits=31), b""
    while data := data or file.read(CHUNK_BYTES // 16):
        try:
            yield unpacker.decompress(data, CHUNK_BYTES)
        except zlib.error:
            return
        data = unpacker.unconsumed_tail
        if unpacker.eof:
            unpacker, data = zlib.decompressobj(wbits=31), unpacker.unused_data
    yield unpacker.flush()


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(filter(None, chunks), b"")
    encoding = json.detect_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for chunk in chain([first], chunks):
        is_plain = encoding == "utf-8" and chunk.isascii() and not decoder.getstate()[0]
        yield chunk if is_plain else decoder.decode(chunk).encode()
    yield decoder.decode(b"", final=True).encode()
