"""An EMA for Lightning, under either of its import names."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from multiprocessing import parent_process
from typing import TYPE_CHECKING, Any

from .._core.claim import Patch
from .._extras import needs_extra
from ..ema import EMA
from ._callback import LIVE, BaseCallback, evaluates_live, keepers_of, same_random_numbers
from ._spawn import extend_launcher

__all__ = ["EMACallback"]


def _callback_classes() -> tuple[type, ...]:
    """Each package accepts only its own `Callback`, so ours descends from all that are there."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            found.append(import_module(package).Callback)
            extend_launcher(package)
    with needs_extra("lightning"):
        return tuple(dict.fromkeys(found)) or (import_module("lightning.pytorch").Callback,)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:

    class _Callback(*_callback_classes()):
        pass


class EMACallback(BaseCallback, _Callback):
    """Keeps an average of the module, and validates, tests and predicts with it.

    It takes the arguments of `tadema.EMA` less the model, or a ready-made EMA. With `log_stats` it
    logs the decay and the distance, and with `evaluate_live` the live weights' metrics as well.
    """

    _fitting = _began = False
    _writes = _gathers = True
    _fit_from: int | None = None  # the EMA's step when the last fit was set up
    _settled = False  # whether the average is known to belong to the loaded weights
    _stays_live = False  # during the evaluation that `evaluate_live` adds
    _global_step = 0  # when the batch began

    @property
    def ema(self) -> EMA:
        """The EMA. It exists from `configure_optimizers` on."""
        return self._keeper.ema

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._keeper.model, self._settled = pl_module, False
        self._writes, self._fitting = trainer.is_global_zero, stage == "fit"
        # Under DeepSpeed ZeRO-3 each rank writes a file of its own, and reads that one again.
        self._gathers = not getattr(trainer.strategy, "zero_stage_3", False)
        if parent_process() is not None:
            self._keeper.unshare()
        # With `weights_only`, Lightning saves without calling any callback.
        for owner, around in (trainer, _save_live_weights), (trainer.strategy, _save_averages):
            _patch_once(owner, "save_checkpoint", partial(around, trainer))
        if self._evaluates_live:
            for loop in (
                trainer.fit_loop.epoch_loop.val_loop,
                trainer.validate_loop,
                trainer.test_loop,
            ):
                _patch_once(loop, "run", partial(_live_then_averaged, trainer, loop))
        if self._fitting:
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
        return self._keeper.state_dict(self._writes, self._gathers)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._keeper.load(state_dict, to_train=self._fitting)
        self._settled = self._began = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._settle(trainer)
        self._keeper.begin_training()
        self._began = True

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._keeper.follow(trainer.optimizers, at_once=True)
        self._global_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._keeper.flush()
        # The distance may take all ranks, and only some of them may have a logger.
        is_heard = trainer.loggers or trainer.world_size > 1
        has_stepped = trainer.global_step != self._global_step
        if is_heard and has_stepped and trainer._logger_connector.should_update_logs:
            pl_module.log_dict(self._stats(trainer.callbacks), on_step=True, on_epoch=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._keeper.end_training()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._keeper.leave()
        self._keeper.end_training(failed=True)

    def _prepare(self, trainer: Any, pl_module: Any) -> None:
        self._settle(trainer)
        # What `pl_module.optimizers()` returns are wrappers, which inherit the optimizers' methods.
        wrappers = pl_module.optimizers() if trainer.optimizers else []
        self._keeper.watch(wrappers if isinstance(wrappers, list) else [wrappers])

    def _enter(self, trainer: Any, pl_module: Any) -> None:
        keepers = keepers_of(trainer.callbacks)
        if keepers[0] is self._keeper and not self._stays_live:
            self._keeper.enter(keepers)

    def _leave(self, trainer: Any, pl_module: Any) -> None:
        self._keeper.leave()

    # The module's own `start` and `end` hooks both see the live weights, so that one can undo what
    # the other did to them. Checkpoint callbacks come last, and see the live weights too.
    on_validation_start = on_test_start = on_predict_start = _prepare
    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _enter
    on_validation_end = on_test_end = on_predict_end = _leave


def _patch_once(owner: Any, name: str, around: Callable[..., Any]) -> None:
    if isinstance(earlier := vars(owner).get(name), Patch):
        earlier.remove()
    Patch(owner, name, around)


def _log_as_live(log: Callable[..., None], name: str, *args: Any, **kwargs: Any) -> None:
    log(name + LIVE, *args, **kwargs)


def _live_then_averaged(trainer: Any, loop: Any, run: Callable[[], Any]) -> Any:
    """Other callbacks see only the second run, and can then monitor a metric of either."""
    callbacks = trainer.callbacks
    # A loop that restarts is finishing the evaluation in which its checkpoint was saved.
    if trainer.sanity_checking or loop.restarting or not evaluates_live(callbacks):
        return run()
    ours = trainer.callbacks = [c for c in callbacks if isinstance(c, EMACallback)]
    renaming = Patch(trainer.lightning_module, "log", _log_as_live)
    ours[0]._stays_live = True
    try:
        with same_random_numbers():
            live = run()
    finally:
        trainer.callbacks, ours[0]._stays_live = callbacks, False
        renaming.remove()
    return [averaged | other for averaged, other in zip(run(), live, strict=True)]


def _save_live_weights(trainer: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    keepers = keepers_of(trainer.callbacks)
    with keepers[0].live() if keepers else nullcontext():
        return save(*args, **kwargs)


def _save_averages(
    trainer: Any, save: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    if "callbacks" not in checkpoint:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, EMACallback)]
        checkpoint["callbacks"] = {c.state_key: state for c in ours if (state := c.state_dict())}
    return save(checkpoint, *args, **kwargs)
