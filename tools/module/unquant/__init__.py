"""Reads any checkpoint that unquant converts, tensor by tensor, as torch or numpy arrays.

with unquant.open("hf://openai/gpt-oss-20b", framework="pt") as model:
    weight = model.get_tensor("model.layers.0.mlp.experts.down_proj")
"""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, overload

from ._library import Error, Finding, Handle, call_patiently, library, take_report, usage_error

if TYPE_CHECKING:
    import numpy
    import torch

__all__ = ["Error", "Finding", "Model", "Slice", "open"]

Array = TypeVar("Array")
Source = str | os.PathLike[str]

# The names that torch and numpy give the types of safetensors.
_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_FLOATS = {
    "bfloat16": "BF16",
    "bf16": "BF16",
    "float16": "F16",
    "fp16": "F16",
    "float32": "F32",
    "fp32": "F32",
}

# Fewer values than this are read before anyone would reach for Ctrl-C.
_QUICK_VALUES = 1 << 24


class _Entry(NamedTuple):
    number: int
    dtype: str
    shape: list[int]
    is_slow: bool


def _float_name(dtype: object) -> str:
    """Of a name, or of torch's or numpy's own object."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    if name not in _FLOATS:
        raise usage_error(f"dtype is {dtype!r}, not bfloat16, float16 or float32")
    return _FLOATS[name]


def _words(options: dict[str, object]) -> Iterator[bytes | None]:
    """Each option as a flag of the program and its value. A list repeats the flag."""
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            if name == "adapter" and isinstance(value, tuple):
                yield from _words(dict(zip(("adapter", "strength"), value, strict=True)))
            elif isinstance(value, tuple | set):
                yield from _words({name: list(value)})
            elif value is not None and value is not False:
                yield name.replace("_", "-").encode()
                yield None if value is True else _encoded(value)


def _encoded(value: object) -> bytes:
    text = os.fsencode(value if isinstance(value, os.PathLike | bytes) else str(value))
    if b"\0" in text:
        raise usage_error("a path or an option holds a null character")
    return text


class Model(Generic[Array]):
    """An open checkpoint, as `open` returns it. Any thread, and any forked child, may read it."""

    findings: list[Finding]
    """The warnings and notes from opening it."""

    def __init__(self, source: Source, framework: str, options: dict[str, object]) -> None:
        if framework not in ("pt", "torch", "pytorch", "np", "numpy"):
            raise usage_error(f"framework is {framework!r}, not 'pt' or 'np'")
        self._arguments = (source, framework, options)
        self._is_torch = framework not in ("np", "numpy")
        if options.get("dtype") not in (None, "auto"):
            options = options | {"dtype": _TYPES[_float_name(options["dtype"])]}
        handle, path, words = Handle(), _encoded(source), list(_words(options))
        flags = (ctypes.c_char_p * len(words))(*words)
        opening = library().unquant_open
        report = take_report(
            call_patiently(
                lambda stop: opening(stop, path, flags, len(words), ctypes.byref(handle.address))
            )
            or 0
        )
        self.findings = report["findings"]
        if not handle.address:
            raise Error(self.findings)
        self._handle: Handle | None = handle
        self._metadata: dict[str, str] = report["metadata"]
        self._entries = {
            each["name"]: _Entry(number, each["dtype"], each["shape"], each["is_slow"])
            for number, each in enumerate(report["tensors"])
        }

    def keys(self) -> list[str]:
        """The names of the dense tensors, in sorted order."""
        return sorted(self._entries)

    def metadata(self) -> dict[str, str]:
        """The header's metadata, less what describes the quantization."""
        return dict(self._metadata)

    def get_tensor(self, name: str, dtype: object = None) -> Array:
        """A whole tensor. `dtype` rounds floats to that type, straight from their stored codes."""
        entry = self._entry(name)
        return self._read(entry, None, entry.shape, dtype)

    def get_slice(self, name: str, dtype: object = None) -> Slice[Array]:
        """A tensor that is read only as far as it is indexed."""
        return Slice(self, self._entry(name), dtype)

    def iter_rows(self, name: str, chunk_rows: int = 1024, dtype: object = None) -> Iterator[Array]:
        """A tensor in pieces along its first axis, each a new array."""
        tensor = self.get_slice(name, dtype)
        if chunk_rows < 1 or not tensor.get_shape():
            raise usage_error(f"chunk_rows must be positive, and {name!r} must have an axis")
        return (tensor[at : at + chunk_rows] for at in range(0, tensor.get_shape()[0], chunk_rows))

    def close(self) -> None:
        """Releases the files once any reads have ended. Arrays that were read stay valid."""
        self._handle = None

    def __enter__(self) -> Model[Array]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned, and not forked, opens the source again."""
        return Model, self._arguments

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise Error(
                [
                    Finding(
                        "error",
                        "no-match",
                        f"there is no tensor {name!r}; keys() lists them",
                        tensor=name,
                    )
                ]
            )
        return self._entries[name]

    def _type_of(self, entry: _Entry, dtype: object) -> str:
        if dtype is not None and entry.dtype in ("BF16", "F16", "F32", "F64"):
            return _float_name(dtype)
        # numpy has no BF16, and F32 holds every value of it.
        return "F32" if entry.dtype == "BF16" and not self._is_torch else entry.dtype

    def _read(
        self, entry: _Entry, axes: bytes | None, shape: Sequence[int], dtype: object
    ) -> Array:
        handle, type_name = self._handle, self._type_of(entry, dtype)
        if handle is None:
            raise usage_error("the model has been closed")
        array, address = _allocate(self._is_torch, type_name, shape)
        read, arguments = (
            library().unquant_read,
            (handle.address, entry.number, type_name.encode(), axes, address),
        )
        if entry.is_slow or math.prod(shape) >= _QUICK_VALUES:
            failure = call_patiently(lambda stop: read(stop, *arguments), keep=(array, handle))
        else:
            failure = read(None, *arguments)
        if failure:
            raise Error(take_report(failure)["findings"])
        return array


@functools.cache
def _array_type(is_torch: bool, name: str) -> tuple[Any, Any]:
    framework = __import__("torch" if is_torch else "numpy")
    try:
        own = getattr(framework, _TYPES[name]) if is_torch else framework.dtype(_TYPES[name])
    except (AttributeError, KeyError, TypeError):
        raise usage_error(f"{framework.__name__} has no type for {name}") from None
    return framework.empty, own


def _allocate(is_torch: bool, type_name: str, shape: Sequence[int]) -> tuple[Any, int]:
    """An array and its address. The library decodes straight into it."""
    empty, dtype = _array_type(is_torch, type_name)
    # The default device of torch may be one whose memory we cannot write to.
    array = empty(shape, dtype=dtype, device="cpu") if is_torch else empty(shape, dtype)
    return array, array.data_ptr() if is_torch else array.ctypes.data


class Slice(Generic[Array]):
    """A tensor that has not been read. It takes integers, slices with positive steps, and `...`."""

    def __init__(self, model: Model[Array], entry: _Entry, dtype: object) -> None:
        self._model, self._entry, self._dtype = model, entry, dtype

    def get_shape(self) -> list[int]:
        return list(self._entry.shape)

    def get_dtype(self) -> str:
        """As safetensors spells it, such as "BF16"."""
        return self._model._type_of(self._entry, self._dtype)

    def __getitem__(self, index: Any) -> Array:
        sizes, items = self._entry.shape, list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, item in enumerate(items) if item is ...), len(items))
        del items[at : at + 1]
        items[at:at] = [slice(None)] * (len(sizes) - len(items))
        axes, shape = [], []
        try:
            for size, item in zip(sizes, items, strict=True):
                if isinstance(item, slice):
                    axis = range(size)[item]
                    axes.append(
                        axis if axis.step <= size else range(axis.start, axis.start + len(axis))
                    )
                    shape.append(len(axes[-1]))
                else:
                    first = range(size)[operator.index(item)]
                    axes.append(range(first, first + 1))
            if any(axis.step < 0 for axis in axes):
                raise ValueError
        except (IndexError, TypeError, ValueError):
            raise usage_error(f"{index!r} is no index into a tensor of the shape {sizes}") from None
        numbers = [n for axis in axes for n in (axis.start, len(axis), axis.step)]
        packed = struct.pack(f"{len(numbers)}q", *numbers)
        return self._model._read(self._entry, packed, shape, self._dtype)


@overload
def open(
    source: Source, framework: Literal["pt", "torch", "pytorch"] = "pt", **options: object
) -> Model[torch.Tensor]: ...
@overload
def open(
    source: Source, framework: Literal["np", "numpy"], **options: object
) -> Model[numpy.ndarray[Any, Any]]: ...
def open(source: Source, framework: str = "pt", **options: object) -> Model[Any]:
    """Opens a file, a folder, an hf:// name or a URL, and reads only its headers.

    The options are the flags of `unquant convert` that say how to read, with `_` for `-`, such as
    `like="base"`, `allow=["foreign-names"]` or `threads=4`. `adapter` takes a path, a tuple of a
    path and a strength, or a list of those.
    """
    model: Model[Any] = Model(source, framework, options)
    doubts = [each for each in model.findings if each.severity == "warning" and not each.allowed]
    if doubts:
        more = f" (and {len(doubts) - 1} more in `findings`)" if doubts[1:] else ""
        warnings.warn(f"{doubts[0]}{more}", stacklevel=2)
    return model
