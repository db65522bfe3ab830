"""Finds each of the last checkpoint's weights in the others, or names the one that differs."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence

from .checkpoint import Checkpoint
from .sections import MAIN
from .stored import Buffer, Stored
from .torch_file import EXTRA_STATE

Tensors = dict[str, Stored]
Versions = tuple[str, list[Stored]]  # a tensor's name, and that tensor in each checkpoint
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
# Spectral norm's vectors must keep length 1, and a pruning mask must stay 0 or 1.
_BESIDE_ORIGINAL = re.compile(r"(.+)_(u|v|mask)")
_IN_PARAMETRIZATION = re.compile(r"(.+\.)?parametrizations\.\w+\.\d+\.(_u|_v|mask)")


def _is_quantized(name: str, tensors: Tensors) -> bool:
    """Codes mean nothing without their scales, so neither can be averaged alone."""
    tensor = tensors[name]
    if not name.endswith(("weight", "weight_packed")) or len(tensor.shape) < 2:
        return False
    is_scaled = f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
    is_packed = f"{name}.absmax" in tensors  # bitsandbytes may give its codes a float dtype
    return not tensor.is_float or is_packed or (is_scaled and tensor.dtype.itemsize == 1)


def _is_averaged(name: str, tensors: Tensors) -> bool:
    if EXTRA_STATE in name or _IN_PARAMETRIZATION.fullmatch(name) or _is_quantized(name, tensors):
        return False
    beside = _BESIDE_ORIGINAL.fullmatch(name)
    return tensors[name].is_float and not (beside and f"{beside[1]}_orig" in tensors)


def _spellings(names: Collection[str]) -> Iterator[dict[str, str]]:
    """The names without those of wrappers, and then without more and more of a common prefix."""
    plain = {_WRAPPERS.sub("", name): name for name in names}
    if len(plain) < len(names):  # a submodule of the model's own is called "module"
        plain = {name: name for name in names}
    yield plain
    while len({short.partition(".")[:2] for short in plain}) == 1 and "." in min(plain):
        plain = {short.partition(".")[2]: name for short, name in plain.items()}
        yield plain


def _renaming(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Their name for each of ours that they have. Only one side may have a prefix of its own."""
    mine, yours = list(_spellings(ours)), list(_spellings(theirs))
    tries = [({name: name for name in ours}, {name: name for name in theirs})]
    tries += [(mine[0], each) for each in yours] + [(each, yours[0]) for each in mine]
    left, right = max(tries, key=lambda pair: len(pair[0].keys() & pair[1].keys()))
    return {name: right[short] for short, name in left.items() if short in right}


def _tied_to(name: str, tensors: Tensors, among: Collection[str]) -> str | None:
    """Some formats leave a tied weight out, some keep the tie, and some store it twice."""
    tensor = tensors[name]
    if same := next((other for other in among if tensors[other] == tensor), None):
        return same
    # Vectors and zero matrices are often equal by their initialisation alone.
    if len(tensor.shape) < 2 or all((b.read(Buffer()) == 0).all() for b in tensor.blocks()):
        return None
    return next((other for other in among if tensor.has_values_of(tensors[other])), None)


def _paired(last: Checkpoint, other: Checkpoint, section: str) -> Tensors:
    """By the last checkpoint's names, the other's version of each tensor that is averaged."""
    ours, theirs = last.sections[section].tensors, other.sections[section].tensors
    names = _renaming(ours, theirs)
    taken = set(names.values())
    where = f"{other.path}" if section == MAIN else f"{section!r} in {other.path}"
    remedy = "the checkpoints must be of one model"
    remedy += "" if section == MAIN else ", or choose the weights to average with `key`"

    def mismatch(what: str) -> ValueError:
        return ValueError(f"{where} does not match {last.path}: it {what}; {remedy}")

    twins = {}
    for name in (name for name in ours if _is_averaged(name, ours)):
        if (twin := name if name in names else _tied_to(name, ours, names)) is None:
            raise mismatch(f"lacks {name!r}")
        twins[name] = twin
    for name in theirs:
        if name not in taken and _is_averaged(name, theirs) and not _tied_to(name, theirs, taken):
            raise mismatch(f"also has {name!r}")
    for name, their_name in names.items():
        mine, yours = ours[name], theirs[their_name]
        if (mine.is_float, mine.dtype.is_complex) != (yours.is_float, yours.dtype.is_complex):
            raise mismatch(f"has {their_name!r} of dtype {yours.dtype}, not {mine.dtype}")
        if name in twins and mine.shape != yours.shape:
            raise mismatch(f"has {their_name!r} of shape {yours.shape}, not {mine.shape}")
        is_quantized = _is_quantized(name, ours) or _is_quantized(their_name, theirs)
        if is_quantized and not mine.has_values_of(yours):
            raise ValueError(
                f"{their_name!r} is quantized, and differs between {other.path} and {last.path}; "
                "dequantize the checkpoints first"
            )
    return {name: theirs[names[twin]] for name, twin in twins.items()}


def _check_scales(last: Checkpoint, other: Checkpoint) -> None:
    for file in last.adapter_scales.keys() & other.adapter_scales.keys():
        ours, theirs = last.adapter_scales[file], other.adapter_scales[file]
        if key := next((key for key in ours if ours[key] != theirs[key]), None):
            raise ValueError(
                f"{other.path / file} has {key}={theirs[key]}, but {last.path / file} has "
                f"{ours[key]}; adapters that are scaled differently must be merged into their "
                "model before they are averaged"
            )


def match(checkpoints: Sequence[Checkpoint], sections: Collection[str]) -> list[Versions]:
    """The tensors to average. Those that are tied in the last checkpoint come once."""
    last = checkpoints[-1]
    for each in checkpoints:
        _check_scales(last, each)
    found: dict[Stored, Versions] = {}
    for name in sections:
        section = last.sections[name]
        if lacking := [each.path for each in checkpoints if name not in each.sections]:
            if section.size > 1 and not section.is_loose:
                message = f"{lacking[0]} has no {name!r}, so that is copied from {last.path}"
                warnings.warn(message, stacklevel=3)
            continue
        try:
            columns = [_paired(last, each, name) for each in checkpoints]
        except ValueError:
            if section.is_loose:  # it is a log, such as the losses so far
                continue
            raise
        for key, tensor in columns[-1].items():
            label = ".".join(filter(None, (name, key)))
            found.setdefault(tensor, (label, [column[key] for column in columns]))
    return list(found.values())
