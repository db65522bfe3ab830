"""Sorts the files of a checkpoint folder into weights, what goes with them, and what does not."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .distributed import METADATA

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
SHARD = re.compile(r"-\d+-of-\d+")
_INDEX = re.compile(r"(.+\.(?:safetensors|bin))\.index(\.\w+)?\.json")
_ADAPTER_SCALE = ("lora_alpha", "alpha_pattern", "use_rslora")
# What only resuming needs, as transformers and Accelerate name it.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|tadema)([-_]\w+)?\.(pt|pth|bin)"
    r"|optimizer(_\d+)?|trainer_state\.json"
)
_LEFT_OUT = re.compile(
    # Other checkpoints and logs, in the folder of a run's final model.
    r"checkpoint-\d+|runs|\.git|\.cache|.+\.partial"
    # Other copies of the weights, which would be stale: DeepSpeed's, and exports.
    r"|global_step\d+|latest|.+_optim_states\.pt"
    r"|.+\.(h5|msgpack|onnx|onnx_data|gguf|tflite|ot)(\.index\.json)?"
)


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not _LEFT_OUT.fullmatch(path.name):
            yield from _walk(path) if path.is_dir() else [path]


def _is_training_state(path: Path, folder: Path) -> bool:
    return _TRAINING_STATE.fullmatch(path.relative_to(folder).parts[0]) is not None


def _weights_name(path: Path) -> str:
    """The same for a model's shards, their index, and its copy in another format."""
    if index := _INDEX.fullmatch(path.name):
        path = path.with_name(Path(index[1]).stem + (index[2] or "") + ".json")
    return str(path.with_name(SHARD.sub("", path.stem).replace("pytorch_model", "model")))


def _check_index(path: Path) -> None:
    try:
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is not an index of shards: {error!r}") from error
    if missing := sorted(shard for shard in shards if not (path.parent / shard).is_file()):
        raise ValueError(f"{path} lists {missing[0]}, which is missing; was the save interrupted?")


def contents(folder: Path) -> tuple[list[Path], dict[str, list[Path]]]:
    """The files that the output gets, and by name the groups of them that may hold weights."""
    found = list(_walk(folder))
    safe = {_weights_name(path) for path in found if path.suffix == ".safetensors"}
    files: list[Path] = []
    groups: dict[str, list[Path]] = {}
    for path in found:
        if _is_training_state(path, folder):
            # A Trainer's folder is loaded without it, and it is twice the size of the model.
            files += [] if (folder / "trainer_state.json").exists() else [path]
            continue
        is_torch = path.suffix in TORCH_SUFFIXES or ".bin.index." in path.name
        if is_torch and _weights_name(path) in safe:
            continue  # a second copy, which the libraries do not load
        files.append(path)
        if _INDEX.fullmatch(path.name):
            _check_index(path)
        elif path.suffix in SUFFIXES or path.name == METADATA:
            name = Path(_weights_name(path)).relative_to(folder).as_posix()
            groups.setdefault(name, []).append(path)
    return files, groups


def adapter_scale(path: Path) -> dict[str, Any]:
    """The settings in PEFT's config that scale an adapter, and that its shapes do not show."""
    try:
        config = json.loads(path.read_bytes())
        return {key: config.get(key) or None for key in _ADAPTER_SCALE}
    except (AttributeError, ValueError) as error:
        raise ValueError(f"{path} is not an adapter's config: {error!r}") from error


def describes_one_model(folder: Path) -> bool:
    return any(
        path.name.endswith(("config.json", "index.json", METADATA)) for path in folder.iterdir()
    )


def is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return any(each.suffix in SUFFIXES or each.name == METADATA for each in _walk(path))
    is_part = SHARD.search(path.name) or _is_training_state(path, path.parent)
    return path.suffix in SUFFIXES and not is_part
