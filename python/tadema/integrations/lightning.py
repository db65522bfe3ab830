"""An EMA for Lightning, under either of its import names."""

from contextlib import ExitStack, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._extras import needs_extra
from ..ema import EMA
from ..schedules import Schedule
from ._keeper import HasKeeper, Keeper

__all__ = ["EMACallback"]


def _callback_classes() -> tuple[type, ...]:
    """Each package accepts only its own `Callback`, so ours descends from all that are there."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            found.append(import_module(package).Callback)
    with needs_extra("lightning"):
        return tuple(dict.fromkeys(found)) or (import_module("lightning.pytorch").Callback,)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:

    class _Callback(*_callback_classes()):
        pass


class EMACallback(HasKeeper, _Callback):
    """Keeps an average of the module, and validates, tests and predicts with it.

    Args:
        decay: As for `tadema.EMA`; or a ready-made EMA.
        options: The keyword options of `tadema.EMA`.
    """

    def __init__(self, decay: float | Schedule | EMA | None = None, **options: Any) -> None:
        self._keeper = Keeper(decay, options)
        self._writes = True
        self._fit_from: int | None = None  # the EMA's step when the last fit was set up
        self._began = False
        self._applied: ExitStack | None = None
        self._settled = False  # whether the average is known to belong to the loaded weights

    @property
    def ema(self) -> EMA:
        """The EMA. It exists from `configure_optimizers` on."""
        return self._keeper.ema

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._keeper.model, self._settled = pl_module, False
        self._writes = trainer.is_global_zero
        if stage == "fit":
            if self._fit_from is not None:
                self._keeper.release()
                # A fit that never began was a Tuner's, which has put the weights back.
                if not self._began and self._fit_from != self._keeper.step:
                    self._keeper.restart()
            self._fit_from, self._began = self._keeper.step, False

    def _settle(self, trainer: Any) -> None:
        """A checkpoint without an average has replaced the weights that ours came from."""
        if not self._settled and trainer.ckpt_path is not None:
            self._keeper.restart()
        self._settled = True

    def state_dict(self) -> dict[str, Any]:
        return self._keeper.state_dict(self._writes)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ema.load_state_dict(state_dict)
        self._settled = self._began = True

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._applied is not None:  # a save during validation must still hold the live weights
            self._leave()
            state = checkpoint["state_dict"]
            for name, value in trainer.strategy.lightning_module_state_dict().items():
                if name in state and isinstance(value, Tensor):
                    state[name] = value.clone()
            self._enter(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._settle(trainer)
        self._keeper.begin_training()
        self._began = True

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # DeepSpeed steps its inner optimizer before the model has the new weights.
        at_once = not hasattr(trainer.strategy, "deepspeed_engine")
        self._keeper.follow(trainer.optimizers, at_once)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._keeper.flush()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._keeper.unfollow()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._leave()
        self._keeper.unfollow()

    def _enter(self, trainer: Any, pl_module: Any = None) -> None:
        self._settle(trainer)
        if self._applied is None:
            applied = ExitStack()
            applied.enter_context(self._keeper.applied())
            self._applied = applied

    def _leave(self, trainer: Any = None, pl_module: Any = None) -> None:
        applied, self._applied = self._applied, None
        if applied is not None:
            applied.close()

    # Lightning calls its checkpoint callbacks last, so they see the live weights again.
    on_validation_start = on_test_start = on_predict_start = _enter
    on_validation_end = on_test_end = on_predict_end = _leave
