"""Compiled loops over arrays, and the byte-level steps that they share."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, config, types
from numba.extending import intrinsic
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]
type Bools = NDArray[np.bool_]
type Int32s = NDArray[np.int32]
type Int64s = NDArray[np.int64]
type Records = NDArray[Any]

_ROOT = Path(__file__).parent.parent
_OWN_IMPORT = re.compile(rb"^from ((?:lanes|feeds|live|store)\.[\w.]+) import", re.MULTILINE)


@functools.cache
def _digest(path: Path) -> bytes:
    source = path.read_bytes()
    imported = (_ROOT / f"{module.decode().replace('.', '/')}.py" for module in _OWN_IMPORT.findall(source))
    return hashlib.sha256(source + b"".join(map(_digest, filter(Path.exists, imported)))).digest()


class _StampsImportsToo:
    """Numba watches only a kernel's own file, and would keep old code for what it calls in another."""

    _py_file: str

    def get_source_stamp(self) -> bytes:
        return _digest(Path(self._py_file))


class GivenCache(_StampsImportsToo, caching.UserProvidedCacheLocator): ...


class InTreeCache(_StampsImportsToo, caching.InTreeCacheLocator): ...


class UserCache(_StampsImportsToo, caching.UserWideCacheLocator): ...


vars(config)["CACHE_LOCATOR_CLASSES"] = ",".join(f"{__name__}.{c}" for c in ("GivenCache", "InTreeCache", "UserCache"))
# Kernels never allocate, so they run without numba's reference counts, which cost two atomic steps for each argument.
_compile = functools.partial(cast(Any, numba).njit, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a loop that Python calls. It runs without the GIL and is cached on disk."""
    return cast(F, _compile(cache=True)(function))


def brief[F: Callable[..., Any]](function: F) -> F:
    """Compile a loop so short that it keeps the GIL, since getting that back would take longer than the loop."""
    return cast(F, _compile(cache=True, nogil=False)(function))


def step[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, _compile(no_cpython_wrapper=True)(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small step into each of its callers."""
    return cast(F, _compile(no_cpython_wrapper=True, forceinline=True)(function))


def constant(text: bytes) -> Bytes:
    """View bytes as an array that a kernel can read."""
    return np.frombuffer(text, np.uint8)


# A loop over ticks asks for the memory of the tick this far ahead. With many series, each is a cache miss.
AHEAD = 12


@cast(Any, intrinsic)  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading array[index] into the cache. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte, int32, int64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
        items = context.make_array(array)(context, builder, arguments[0])
        stride = builder.extract_value(items.strides, 0)
        offset = builder.mul(context.cast(builder, arguments[1], index, types.int64), stride)
        start = builder.gep(builder.bitcast(items.data, byte.as_pointer()), [offset])
        kind = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte.as_pointer()], kind)
        size = context.get_abi_sizeof(context.get_data_type(array.dtype))
        for at in {*range(0, size, 64), size - 1 if size > 8 else 0}:
            builder.call(function, [builder.gep(start, [int64(at)]), int32(0), int32(3), int32(1)])

    return types.void(array, index), generate


@inline
def slot_ahead(ticks: Records, i: int, distance: int) -> int:
    return ticks[min(i + distance, len(ticks) - 1)]["slot"]  # type: ignore[no-any-return]


@inline
def mix(state: Any, word: Any) -> Any:
    """Fold a 64-bit word into a hash."""
    mixed = (np.uint64(state) ^ np.uint64(word)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return mixed ^ (mixed >> np.uint64(32))


@inline
def copy_bytes(source: Bytes, start: int, end: int, target: Bytes, at: int) -> int:
    """Copy source[start:end] to target[at:], and return where it ends there."""
    for i in range(end - start):
        target[np.uint64(at + i)] = source[np.uint64(start + i)]
    return at + end - start


@inline
def same_bytes(left: Bytes, start: int, end: int, right: Bytes, at: int) -> bool:
    """Tell whether right[at:] starts with left[start:end]."""
    differs = 0
    for i in range(end - start):
        differs |= left[np.uint64(start + i)] ^ right[np.uint64(at + i)]
    return differs == 0
