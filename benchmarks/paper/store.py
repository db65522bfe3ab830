"""An experiment's folder. A file appears there whole or not at all, so a study can resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import data
from .presets import Experiment

# These change no run. The data's digest stands for its source.
_FREE_TO_CHANGE = ("seeds", "readings", "source")


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    partial = path.with_name(f"{path.name}.partial")
    yield partial
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    with whole(path) as partial:
        partial.write_text(json.dumps(value, indent=1), encoding="utf-8")


@dataclass(frozen=True)
class Store:
    experiment: Experiment
    out: Path
    device: str = "cpu"

    def path(self, name: str) -> Path:
        return self.out / self.experiment.name / name

    def has(self, record: str) -> bool:
        return self.path(f"{record}.json").exists()

    def read(self, record: str) -> Any:
        return json.loads(self.path(f"{record}.json").read_text(encoding="utf-8"))

    def write(self, record: str, value: Any) -> None:
        write_json(self.path(f"{record}.json"), value)

    def data(self) -> data.Data:
        own = self.experiment
        return data.load(own.dataset, own.source, own.size, self.out / "downloads")

    def claim(self) -> None:
        """Makes the folder, and refuses one whose runs had other settings."""
        settings = {k: v for k, v in asdict(self.experiment).items() if k not in _FREE_TO_CHANGE}
        settings["data"] = self.data().digest()
        earlier = self.read("settings") if self.has("settings") else settings
        for key, value in settings.items():
            if earlier.get(key) != value:
                raise data.StudyError(
                    f"{self.path('')} holds runs with {key} {earlier.get(key)}, not {value}; "
                    "choose another --out"
                )
        self.path("").mkdir(parents=True, exist_ok=True)
        self.write("settings", settings)
