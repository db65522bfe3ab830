"""The `applied()` blocks that are open, in any thread, and what is refused while they are."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tadema_kernels import tensors_in

from .._core.memory import address
from .._model.tensors import ModelTensors
from .._torch import modules
from .backup import Backup

OPEN: list["Block"] = []  # oldest first
_LOCK = threading.RLock()


def _refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} inside applied() is refused: the model holds the average there, and gets its "
        "live weights back when the block ends. Do it after the block"
    )


def refuse_inside(action: str, tensors: Iterable[Tensor], average: object = None) -> None:
    """Raises if a block is open for that average, or has replaced one of the tensors."""
    places = set(map(address, tensors)) if OPEN else ()
    if any(b.average is average or not b.addresses.isdisjoint(places) for b in OPEN[:]):
        raise _refusal(action)


def _refuse_load() -> None:
    raise _refusal("the model's load_state_dict()")


class Block:
    """Blocks need not end in the order in which they began: threads and generators overlap them.

    One that ends early is undone only after the later ones, whose backups hold its average.
    """

    def __init__(self, average: object, model: ModelTensors, backup: Backup) -> None:
        self.average, self._model, self._backup = average, model, backup
        self._thread, self._ended = threading.get_ident(), False
        self._hooked: list[dict[Any, Any]] = []
        self._step_hook: Any = None

    @property
    def addresses(self) -> set[object]:
        return set(map(address, self._backup.live))

    def _overlaps(self, other: "Block") -> bool:
        return not self.addresses.isdisjoint(other.addresses)

    def _refuse_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        own = set(map(id, tensors_in(self._model.cells)))
        params = [param for group in optimizer.param_groups for param in group["params"]]
        shared = own.intersection(map(id, params)) or self.addresses & set(map(address, params))
        if shared and self in OPEN:
            raise _refusal("an optimizer's step")

    def begin(self, write: Callable[[], None]) -> None:
        def swap() -> None:
            self._backup.take()
            OPEN.append(self)
            write()

        with _LOCK:
            for other in OPEN:
                is_foreign = other._thread != self._thread and other.average is not self.average
                if is_foreign and self._overlaps(other):
                    raise _refusal("another thread's applied() with another average")
            self._hooked = self._model.load_hooks
            for hooks in self._hooked:
                hooks[id(self)] = modules.TemporaryHook(_refuse_load)
            self._step_hook = register_optimizer_step_pre_hook(self._refuse_step)
            modules.while_unmerged(self._model.merging, swap)

    def end(self) -> None:
        with _LOCK:
            self._ended, failure = True, None
            for block in reversed(OPEN[:] if self in OPEN else [*OPEN, self]):
                later = OPEN[OPEN.index(block) + 1 :] if block in OPEN else []
                if block._ended and not any(map(block._overlaps, later)):
                    try:
                        block._undo()
                    except Exception as error:  # the earlier blocks must still be undone
                        failure = error
            if failure is not None:
                raise failure

    def _undo(self) -> None:
        for hooks in self._hooked:
            hooks.pop(id(self), None)
        if self._step_hook is not None:
            self._step_hook.remove()
            self._step_hook = None
        if self in OPEN:
            OPEN.remove(self)
            modules.while_unmerged(self._model.merging, self._backup.restore)
