"""Finds files, and reads their text whatever it is packed in."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from lanes.choices import RefusedError

# Large enough to spread the cost of each call, and small enough for its columns to stay in cache.
BLOCK_BYTES = 2 << 20
LINE_BYTES_MAX = 1 << 20

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_ZIP, _PARQUET, _UTF_16, _UTF_8 = b"PK\x03\x04", b"PAR1", (b"\xff\xfe", b"\xfe\xff"), b"\xef\xbb\xbf"
# FIX as it comes off the wire has no line ends, so each message is given one.
_FIX_SEAM = re.compile(rb"([\x01|]10=\d{3}[\x01|])(?=8=FIX)")
_UNFINISHED = (".part", ".partial", ".tmp", ".crdownload", ".CHECKSUM", "~")


class File(NamedTuple):
    """A file on disk, or one member of a zip file."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        # A name that is not UTF-8 has to be fit for the store.
        return os.fsencode(f"{self.path}/{self.member}" if self.member else self.path).decode(errors="backslashreplace")

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]


def _is_wanted(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "lost+found")) and not name.endswith(_UNFINISHED)


def _fail(error: OSError) -> None:
    raise error


def walk(folder: Path, on_error: Callable[[OSError], None] = _fail) -> Iterator[Path]:
    """List a tree's files by name, less hidden ones and those that are named as unfinished."""
    with os.scandir(folder) as found:
        entries = sorted((entry for entry in found if _is_wanted(entry.name)), key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            try:
                yield from walk(Path(entry.path), on_error)
            except OSError as error:
                on_error(error)
        elif entry.is_file():
            yield Path(entry.path)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn a failure to read into a refusal. A packed file that is cut short may yet be finished."""
    try:
        yield
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise RefusedError(f"it cannot be read: {getattr(error, 'strerror', None) or error}", may_pass=True) from None
    except (pa.ArrowException, UnicodeError, NotImplementedError) as error:
        raise RefusedError(f"it cannot be read: {error}") from None


def _magic(path: Path) -> bytes:
    if not path.is_file() and path.exists():
        raise RefusedError("it is not a regular file, and has to be read more than once")
    with path.open("rb") as file:
        return file.read(4)


def members(path: Path) -> list[File]:
    with refusing():
        if _magic(path) != _ZIP:
            return [File(path)]
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if any(entry.flag_bits & 1 for entry in entries):
        raise RefusedError("it is encrypted")
    if any(entry.filename == "[Content_Types].xml" for entry in entries):
        raise RefusedError("it is a workbook. Save the sheet as CSV.")
    return [File(path, name) for name in sorted(e.filename for e in entries) if all(map(_is_wanted, name.split("/")))]


def is_parquet(file: File) -> bool:
    return not file.member and _magic(file.path) == _PARQUET


def _unpacked(file: File, raw: Any, stack: contextlib.ExitStack) -> Any:
    if file.member:
        raw = stack.enter_context(stack.enter_context(zipfile.ZipFile(raw)).open(file.member))
    for magic, codec in _CODECS.items():
        if raw.peek(4).startswith(magic):
            raw = io.BufferedReader(stack.enter_context(pa.CompressedInputStream(raw, codec)))
    if raw.peek(2).startswith(_UTF_16):
        raw = io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(raw, "r"), "utf-16", "utf-8"))
    return raw


def blocks(file: File, advance: Callable[[float], None] = lambda share: None) -> Iterator[bytes]:
    """Yield whole lines of UTF-8, and last on its own a line that has no end. `advance` hears the share done."""
    with contextlib.ExitStack() as stack:
        raw = stack.enter_context(file.path.open("rb"))
        size, stream = os.fstat(raw.fileno()).st_size, _unpacked(file, raw, stack)
        is_text, rest = not is_parquet(file), stream.read(len(_UTF_8)).removeprefix(_UTF_8)
        is_fix = (rest + stream.peek(2)).startswith(b"8=FIX")
        while data := stream.read(BLOCK_BYTES):
            if is_fix:
                rest, data = b"", _FIX_SEAM.sub(b"\\1\n", rest + data)
            # A CR at the very end may be half of a CRLF.
            cut = (data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1) if is_text else len(data)
            if cut:
                yield rest + memoryview(data)[:cut]
            if len(rest := data[cut:] if cut else rest + data) > LINE_BYTES_MAX:
                raise RefusedError(f"it has a line of over {LINE_BYTES_MAX >> 20} MB, so it is no table of text")
            advance(min(raw.tell() / max(size, 1), 1) if not raw.closed else 1)
        if rest:
            yield rest
