"""An EMA for the `Trainer` of Hugging Face transformers."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch

from .._extras import needs_extra
from ..ema import EMA
from ..schedules import Schedule
from ._keeper import HasKeeper, Keeper

with needs_extra("transformers"):
    from transformers import Trainer, TrainerCallback

__all__ = ["STATE_FILE", "EMACallback"]

STATE_FILE = "tadema.pt"


def _trainer_frames() -> Iterator[dict[str, Any]]:
    """The variables of the Trainer methods now running, innermost first.

    Callbacks are told neither their trainer nor the checkpoint that it resumes from.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            variables = frame.f_locals
            if isinstance(variables.get("self"), Trainer):
                yield variables
        frame = frame.f_back


class EMACallback(HasKeeper, TrainerCallback):
    """Keeps an average of the model, and evaluates and predicts with it.

    Args:
        decay: As for `tadema.EMA`; or a ready-made EMA.
        options: The keyword options of `tadema.EMA`.
    """

    def __init__(self, decay: float | Schedule | EMA | None = None, **options: Any) -> None:
        self._keeper = Keeper(decay, options)
        self._trainer: Any = None
        self._applied = False

    @property
    def ema(self) -> EMA:
        """The EMA. It exists once the trainer that was given this callback does."""
        return self._keeper.ema

    def save_averaged(self, output_dir: str | os.PathLike[str]) -> None:
        """`trainer.save_model`, with the average for weights. Call it on every rank."""
        if self._trainer is None:
            raise RuntimeError("there is nothing to save: no trainer has used this callback")
        self._averaged(self._trainer, self._trainer.save_model, os.fspath(output_dir))

    def _join_trainer(self) -> None:
        """No event comes before an evaluation, or after one that raises, so methods are wrapped."""
        trainer = next(_trainer_frames(), {}).get("self")
        if trainer is None:
            raise RuntimeError("EMACallback must be called by a transformers.Trainer")
        self._keeper.model = trainer.model
        if trainer is not self._trainer:
            self._trainer = trainer
            for name, wrapper in (
                ("evaluate", self._averaged),
                ("predict", self._averaged),
                ("save_model", self._with_state),
            ):
                method = getattr(trainer, name)
                setattr(trainer, name, update_wrapper(partial(wrapper, trainer, method), method))

    def _serves(self, trainer: Any) -> bool:
        """False once the callback has been removed from the trainer."""
        if self not in trainer.callback_handler.callbacks:
            return False
        self._keeper.model = trainer.model
        return True

    def _averaged(self, trainer: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._applied or not self._serves(trainer):
            return method(*args, **kwargs)
        # A schedule-free optimizer rewrites the weights for evaluation; let it do so to its own.
        if callable(getattr(trainer.optimizer, "eval", None)):
            trainer.optimizer.eval()
        with self._keeper.applied():
            self._applied = True
            try:
                return method(*args, **kwargs)
            finally:
                self._applied = False

    def _with_state(
        self, trainer: Any, save: Callable[..., Any], output_dir: Any = None, *args: Any, **kw: Any
    ) -> Any:
        """`on_save` would be too late: by then the previous checkpoint may have been deleted."""
        result = save(output_dir, *args, **kw)
        folder = Path(output_dir or "")
        is_checkpoint = folder.name == f"checkpoint-{trainer.state.global_step}"
        if is_checkpoint and self._serves(trainer):
            state = self._keeper.state_dict(trainer.args.should_save)
            if trainer.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(state, folder / STATE_FILE)
        return result

    def _load(self, checkpoint: str | os.PathLike[str]) -> None:
        path = Path(checkpoint, STATE_FILE)
        if not path.exists():
            warnings.warn(f"there is no {path}; the average restarts from the model", stacklevel=2)
        state = path.exists() and torch.load(path, map_location="cpu", weights_only=True)
        if state:
            self.ema.load_state_dict(state)
        else:
            self._keeper.restart()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._join_trainer()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._join_trainer()
        self._keeper.unfollow()  # an earlier run may have ended in an exception
        key = "resume_from_checkpoint"
        checkpoint = next((frame[key] for frame in _trainer_frames() if key in frame), None)
        if checkpoint:
            self._load(checkpoint)
        elif state.global_step:
            raise RuntimeError("the trainer has resumed, but EMACallback cannot tell from where")
        self._keeper.begin_training()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._keeper.follow([self._trainer.optimizer], at_once=False)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._keeper.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._keeper.unfollow()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._load(state.best_model_checkpoint)
