"""The snapshot format (docs/posthoc.md). Every release reads all the earlier versions."""

import io
import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tadema_kernels import checked_count

from .._core.profiles import Weighting
from .._disk.files import atomically
from .._disk.saving import save_safetensors
from .._disk.torch_file import DTYPES
from .._weights.checkpoint import decode_schedule, encode_schedule
from ..schedules import Uniform
from . import checksum

FORMAT_VERSION = 1
_KEY = "tadema.posthoc"
_MAX_HEADER = 100_000_000  # bytes; safetensors' own limit
_COARSER_THAN_F64 = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

History = dict[str, int]  # the last step that each branch contributes, oldest branch first
Layout = dict[str, tuple[str, torch.dtype]]  # the name a tensor is stored under; the model's dtype


@dataclass
class Contents:
    layout: Layout = field(default_factory=dict)
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)  # one an average, or one for all
    others: dict[str, Any] = field(default_factory=dict)  # what is not a dense tensor
    versions: dict[str, Any] = field(default_factory=dict)  # the state dict's `_metadata`


@dataclass(frozen=True)
class Snapshot:
    """A file's checked header."""

    path: Path
    step: int
    history: History
    averages: list[Weighting]
    layout: Layout
    keys: dict[str, list[str]]  # by name, the stored tensor of each average
    shapes: dict[str, list[int]]
    eps: float  # of the coarsest averaged dtype

    def is_shared(self, name: str) -> bool:
        return len(set(self.keys[name])) == 1


def encode_averages(averages: Sequence[Weighting]) -> list[dict[str, Any]]:
    return [{**vars(each), "schedule": encode_schedule(each.schedule)} for each in averages]


def decode_average(saved: Mapping[str, Any]) -> Weighting:
    """Also takes an EMA's checkpoint."""
    schedule = decode_schedule(saved["schedule"], Uniform())
    return Weighting(schedule, saved["start_after"], saved["every"])


def decode_history(saved: Any) -> History:
    return {branch: checked_count("a step", step, 0) for branch, step in dict(saved).items()}


def _unpickle(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _pack_others(others: dict[str, Any]) -> Tensor:
    buffer = io.BytesIO()
    torch.save(others, buffer)
    try:  # now, and not after the run
        _unpickle(buffer.getvalue())
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"the model's extra state ({', '.join(others)}) cannot be loaded without running "
            "code; have get_extra_state() return plain data, or pass its name as `exclude`"
        ) from error
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def write(path: Path, history: History, averages: Sequence[Weighting], contents: Contents) -> None:
    tensors = {
        f"{i if len(copies) > 1 else 'all'}/{name}": tensor
        for name, copies in contents.tensors.items()
        for i, tensor in enumerate(copies)
    }
    if contents.others:
        tensors["others"] = _pack_others(contents.others)
    header = {
        "format_version": FORMAT_VERSION,
        "history": list(history.items()),
        "averages": encode_averages(averages),
        "tensors": {name: [key, str(dtype)] for name, (key, dtype) in contents.layout.items()},
        "versions": contents.versions,
        "checksum": checksum.KEY,
    }
    with atomically(path) as partial:
        save_safetensors(tensors, partial, {_KEY: json.dumps(header), checksum.KEY: checksum.BLANK})
        checksum.fill_in(partial)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file, whose tensors are mapped and not copied. Any fault in it is reported by name."""
    try:
        with safe_open(path, "pt", device="cpu") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or not a safetensors file: {error}. {checksum.REMEDY}"
        ) from error
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}. {checksum.REMEDY}") from error
    except (AttributeError, IndexError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _header(file: Any) -> Any:
    if _KEY not in (file.metadata() or {}):
        raise ValueError("it is not a snapshot from tadema.posthoc")
    header = json.loads(file.metadata()[_KEY])
    version = checked_count("format_version", header["format_version"], 1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, newer than the {FORMAT_VERSION} that this release "
            "reads; upgrade tadema"
        )
    return header


def is_snapshot(path: Path) -> bool:
    """Whether a file says that it is one, even if it has been cut short."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return length < _MAX_HEADER and f'"{_KEY}"'.encode() in file.read(length)


def read(path: Path) -> Snapshot:
    with opened(path) as file:
        header = _header(file)
        # It is declared twice, so that damage to one mention does not switch the check off.
        if "checksum" in header or checksum.KEY in file.metadata():
            checksum.verify(path)
        history = decode_history(header["history"])
        averages = [decode_average(saved) for saved in header["averages"]]
        layout = {name: (key, DTYPES[dtype]) for name, (key, dtype) in header["tensors"].items()}
        stored = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
        keys, shapes, dtypes = {}, {}, {torch.float64}
        for name, (key, _) in layout.items():
            shared = f"all/{key}" in stored
            keys[name] = [f"{'all' if shared else i}/{key}" for i in range(len(averages))]
            shapes[name] = stored[keys[name][0]].get_shape()
            if any(stored[each].get_shape() != shapes[name] for each in keys[name][1:]):
                raise ValueError(f"its averages of {name!r} differ in shape")
            if not shared:
                dtypes.add(_COARSER_THAN_F64.get(stored[keys[name][0]].get_dtype(), torch.float64))
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        return Snapshot(path, [*history.values()][-1], history, averages, layout, keys, shapes, eps)


def read_others(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries of the state dict that are not dense tensors, and its `_metadata`."""
    with opened(path) as file:
        present = "others" in file.keys()  # noqa: SIM118
        others = _unpickle(file.get_tensor("others").numpy().tobytes()) if present else {}
        return dict(others), dict(_header(file)["versions"])
