"""Finds the tensors in what `torch.save` wrote, in its zip format or the one before."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

import torch

from . import archive
from .pickles import StandIn, Unpickler
from .stored import Box, Chunk, Leaves, Stored, Unreadable

EXTRA_STATE = "_extra_state"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.BoolStorage": torch.bool,
    "torch.QInt32Storage": torch.int32,
}  # the others hold bytes
DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_REBUILD = "torch._utils._rebuild_"


@dataclass
class _Storage:
    dtype: torch.dtype
    size: int  # in bytes
    start: int = 0
    record: archive.Record | None = None


class _Reader(Unpickler):
    """Notes the storages, whose bytes lie outside the pickle."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # the class of a module, with its source
            return saved[1]
        _, kind, key, _, numel, *view = saved
        if any(view):
            raise ValueError("it is from before torch 0.4; load it and save it again")
        dtype = _STORAGE_DTYPES.get(kind.name.replace(".cuda.", "."), torch.uint8)
        return self.storages.setdefault(key, _Storage(dtype, numel * dtype.itemsize))

    def tensor(self, value: Any) -> Any:
        """A `Stored` or an `Unreadable` if `value` stands for a tensor, and else `value`."""
        if not isinstance(value, StandIn):
            return value
        if value.name == "torch._tensor._rebuild_from_type_v2":  # a subclass, or has attributes
            rebuild, kind, arguments, _ = value.arguments
            tensor = self.tensor(rebuild(*arguments))
            return Unreadable(kind.name) if isinstance(tensor, Unreadable) else tensor
        if value.name.endswith(".ShardedTensor"):
            return Unreadable(value.name)
        if not value.name.startswith(_REBUILD):
            return value
        kind = value.name.removeprefix(_REBUILD)
        if kind.startswith(("parameter", "device_tensor_from_cpu")):
            return self.tensor(value.arguments[0])
        if kind not in ("tensor", "tensor_v2", "tensor_v3"):
            return Unreadable(
                kind.replace("qt", "quantized t").replace("_", " "),
                is_weight=kind != "sparse_tensor",
            )
        storage, offset, shape, stride, *rest = value.arguments
        dtype = DTYPES[rest.pop(2).name] if kind == "tensor_v3" else storage.dtype
        if any(any(flags.values()) for flags in rest[2:] if flags):
            return Unreadable("conjugated or negated view")
        start, box = storage.start + offset * dtype.itemsize, Box((0,) * len(shape), tuple(shape))
        chunk = Chunk(self.path, start, dtype, box, tuple(stride), storage.record)
        if min((offset, *shape, *stride)) < 0 or (
            chunk.numel and start + chunk.span > storage.start + storage.size
        ):
            raise ValueError("a tensor reaches outside its storage")
        return Stored.whole(chunk)

    def leaves(self, value: Any, keys: tuple[str, ...] = (), within: Any = ()) -> Iterator[Any]:
        """`within` holds the containers on the way here, which may refer to each other."""
        value = self.tensor(value)
        children = _children(value, is_root=not keys)
        if children is None:
            yield keys, value
        elif keys and keys[-1].endswith(EXTRA_STATE):
            yield keys, self._with_tensors(value)
        elif id(value) not in within:
            for key, child in children.items():
                yield from self.leaves(child, (*keys, str(key)), (*within, id(value)))

    def _with_tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_tensors(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._with_tensors, value))
        return self.tensor(value)


def _is_module(value: Any) -> bool:
    return (
        isinstance(value, StandIn) and isinstance(value.state, dict) and "_modules" in value.state
    )


def _state_dict(module: StandIn, prefix: str = "") -> dict[str, Any]:
    """Of a module that was saved whole."""
    state = module.state
    unsaved = state.get("_non_persistent_buffers_set", ())
    unsaved = unsaved.arguments[0] if isinstance(unsaved, StandIn) else unsaved
    own = {**state["_parameters"], **state["_buffers"]}
    found = {prefix + key: tensor for key, tensor in own.items() if key not in unsaved}
    for key, child in state["_modules"].items():
        found |= _state_dict(child, f"{prefix}{key}.") if _is_module(child) else {}
    return found


def _children(value: Any, is_root: bool) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if _is_module(value):
        return _state_dict(value)
    if isinstance(value, StandIn):  # a subclass of dict or list, or an object that holds it all
        value = value.items or (value.state if is_root else None)
    return value if isinstance(value, dict) else None


def read_archive(path: Path, file: BinaryIO, begin: int, end: int) -> Leaves:
    records = archive.records(file, begin, end)

    def contents(name: str) -> bytes:
        file.seek(records[name].start)
        return file.read(records[name].size)

    if "byteorder" in records and contents("byteorder") != b"little":
        raise ValueError("it is from a big-endian machine; load it and save it again")
    reader = _Reader(io.BytesIO(contents("data.pkl")), path)
    root = reader.load()
    for key, storage in reader.storages.items():
        storage.record = records[f"data/{key}"]
        storage.start, storage.size = storage.record.start, storage.record.size
    return dict(reader.leaves(root))


def _read_legacy(path: Path, file: BinaryIO, size: int) -> Leaves:
    """Five pickles, and then each storage after eight bytes that give its length."""
    if Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it is a plain pickle; save it with torch.save")
    for _ in ("version", "machine"):
        Unpickler(file).load()
    reader = _Reader(file, path)
    root, keys, end = reader.load(), Unpickler(file).load(), file.tell()
    for storage in map(reader.storages.__getitem__, keys):
        storage.start, end = end + 8, end + 8 + storage.size
    if end > size:
        raise ValueError("it is truncated")
    return dict(reader.leaves(root))


def recognises(head: bytes) -> bool:
    return head.startswith((archive.MAGIC, b"\x80"))


def read(path: Path, file: BinaryIO, size: int) -> Leaves:
    is_archive = file.read(len(archive.MAGIC)) == archive.MAGIC
    file.seek(0)
    return read_archive(path, file, 0, size) if is_archive else _read_legacy(path, file, size)
