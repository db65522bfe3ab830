"""Under distributed training rank 0 writes, whether or not the other ranks have a Recorder too."""

import os
import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from .._torch.ranks import collectives_so_far, default_store

T = TypeVar("T")
_PATIENCE = timedelta(seconds=30)  # for rank 0 to build its Recorder
_GRACE = timedelta(seconds=1)  # for the others to read an outcome: rank 0 may take the store down
_built: Counter[int] = Counter()  # this process's, by the collectives that came before


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Ranks:
    """One Recorder's ranks. Rank 0 posts its outcomes to the store, so it needs no other rank.

    A rank whose Recorder finds none on rank 0 writes for itself.
    """

    def __init__(self) -> None:
        self._name: str | None = None
        self._calls: Counter[str] = Counter()
        if not _is_distributed():
            return
        point, attempt = collectives_so_far(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        _built[point] += 1
        name, store = f"tadema/{attempt}/{point}/{_built[point]}", default_store()
        if dist.get_rank() == 0:
            store.set(name, "")
        else:
            try:
                store.wait([name], _PATIENCE)
            except RuntimeError:
                return
            store.add(f"{name}/readers", 1)
        self._name = name

    @property
    def writes(self) -> bool:
        return self._name is None or not _is_distributed() or dist.get_rank() == 0

    def on_writer(self, topic: str, action: Callable[[], T]) -> T:
        """Runs `action` on the writer. All that ask about `topic` get its result or its error."""
        if self._name is None or not _is_distributed():
            return action()
        self._calls[topic] += 1
        key, store = f"{self._name}/{topic}/{self._calls[topic]}", default_store()
        outcome: Any
        if self.writes:
            try:
                outcome = action()
            except Exception as error:
                outcome = error
            store.set(key, pickle.dumps(outcome))
            if readers := store.add(f"{self._name}/readers", 0):
                with suppress(RuntimeError):
                    store.wait([f"{key}/read/{readers}"], _GRACE)
        else:
            outcome = pickle.loads(store.get(key))
            store.set(f"{key}/read/{store.add(f'{key}/read', 1)}", "")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]
