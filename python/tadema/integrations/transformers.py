"""An EMA for the `Trainer` of Hugging Face transformers."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from .._extras import needs_extra
from .._torch.zero import gathering_on_save
from .._weights.checkpoint import encode_schedule
from ..ema import EMA
from ._callback import LIVE, BaseCallback, evaluates_live, keepers_of, same_random_numbers
from ._keeper import TIMING, Keeper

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


def _keepers(trainer: Any) -> list[Keeper]:
    return keepers_of(trainer.callback_handler.callbacks)


@contextmanager
def _live(trainer: Any) -> Iterator[None]:
    with ExitStack() as blocks:
        for keeper in _keepers(trainer):
            blocks.enter_context(keeper.live())
        yield


def _file_name(place: int) -> str:
    return f"tadema-{place + 1}.pt" if place else STATE_FILE


def _was_saved_by(ema: EMA, state: dict[str, Any]) -> bool:
    same_names = not ema._average.is_whole or set(state.get("shadows", ())) >= set(ema.shadows)
    settings = {name: getattr(ema._clock.timing, name) for name in TIMING}
    settings["schedule"] = encode_schedule(ema.schedule)
    return same_names and all(state.get(name) == value for name, value in settings.items())


def _share_out(checkpoint: str | os.PathLike[str], keepers: list[Keeper]) -> dict[Keeper, Any]:
    """Each keeper gets the saved state that has its settings. The rest are paired in order."""
    paths = takewhile(Path.exists, (Path(checkpoint, _file_name(place)) for place in count()))
    states = [torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in paths]
    shares = {}
    for keeper in keepers if len(states) + len(keepers) > 2 else ():
        places = [i for i, state in enumerate(states) if _was_saved_by(keeper.ema, state)]
        if places:
            shares[keeper] = states.pop(places[0])
    return shares | dict(zip([k for k in keepers if k not in shares], states, strict=False))


class EMACallback(BaseCallback, TrainerCallback):
    """Keeps an average of the model, and evaluates and predicts with it.

    It takes the arguments of `tadema.EMA` less the model, or a ready-made EMA. With `log_stats` it
    logs the decay and the distance, and with `evaluate_live` the live weights' metrics as well.
    """

    _trainer: Any = None

    @property
    def ema(self) -> EMA:
        """The EMA. It exists once the trainer that was given this callback does."""
        return self._keeper.ema

    def save_averaged(self, output_dir: str | os.PathLike[str]) -> None:
        """`trainer.save_model`, with the average for weights. Call it on every rank."""
        if self._trainer is None:
            raise RuntimeError("there is nothing to save: no trainer has used this callback")
        keepers = [self._keeper] if self._serves(self._trainer) else []
        with gathering_on_save(self._trainer.model_wrapped):
            self._holding(keepers, self._trainer, self._trainer.save_model, os.fspath(output_dir))

    def _join_trainer(self) -> None:
        """No event comes before an evaluation, or after one that raises, so methods are wrapped."""
        trainer = next(_trainer_frames(), {}).get("self")
        if trainer is None:
            raise RuntimeError(
                "EMACallback must be called by a transformers.Trainer; pass it in `callbacks=`"
            )
        for keeper in _keepers(trainer):
            keeper.model = trainer.model
        if trainer is not self._trainer:
            self._trainer = trainer
            for name, wrapper in (
                ("evaluate", self._averaged),
                ("predict", self._averaged),
                ("evaluation_loop", self._with_live),
                ("log", self._with_stats),
                ("save_model", self._with_state),
                ("train", self._training),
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
        keepers = _keepers(trainer)
        if not self._serves(trainer) or keepers[0] is not self._keeper:
            return method(*args, **kwargs)
        return self._holding(keepers, trainer, method, *args, **kwargs)

    def _holding(
        self, keepers: list[Keeper], trainer: Any, method: Callable[..., Any], /, *a: Any, **kw: Any
    ) -> Any:
        """Calls the method while the model holds these keepers' averages, or else live weights."""
        self._keeper.watch([trainer.optimizer])
        with _live(trainer):
            self._keeper.enter(keepers)
            try:
                return method(*a, **kw)
            finally:
                self._keeper.leave()

    def _with_live(self, trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Both sets of metrics make one evaluation, for the loggers and for other callbacks."""
        callbacks = trainer.callback_handler.callbacks
        is_first = keepers_of(callbacks)[:1] == [self._keeper]
        if (
            not (is_first and evaluates_live(callbacks))
            or kwargs.get("description") == "Prediction"
        ):
            return loop(*args, **kwargs)
        with _live(trainer), same_random_numbers():
            live = loop(*args, **kwargs).metrics
        output = loop(*args, **kwargs)
        output.metrics.update(
            {k + LIVE: v for k, v in live.items() if not k.endswith("_preparation_time")}
        )
        return output

    def _with_stats(
        self, trainer: Any, log: Callable[..., Any], logs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """`on_log` would be too late, as the loggers come first among the callbacks."""
        # Only the trainer's own log of a step is sure to be made on every rank.
        if trainer.control.should_log and "loss" in logs and self._serves(trainer):
            stats = self._stats(trainer.callback_handler.callbacks)
            logs.update({name: float(value) for name, value in stats.items()})
        return log(logs, *args, **kwargs)

    def _training(self, trainer: Any, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except BaseException:
            self._keeper.end_training(failed=True)
            raise

    def _with_state(
        self, trainer: Any, save: Callable[..., Any], output_dir: Any = None, *args: Any, **kw: Any
    ) -> Any:
        """`on_save` would be too late: by then the previous checkpoint may have been deleted."""
        folder = Path(output_dir or "")
        if folder.name != f"checkpoint-{trainer.state.global_step}" or not self._serves(trainer):
            return save(output_dir, *args, **kw)
        with _live(trainer):
            result = save(output_dir, *args, **kw)
            state = self._keeper.state_dict(trainer.args.should_save)
            if trainer.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                torch.save(state, folder / _file_name(_keepers(trainer).index(self._keeper)))
        return result

    def _load(self, checkpoint: str | os.PathLike[str], to_train: bool) -> None:
        keepers = _keepers(self._trainer)
        state = _share_out(checkpoint, keepers).get(self._keeper)
        if state is None:
            path = Path(checkpoint, _file_name(keepers.index(self._keeper)))
            warnings.warn(f"no {path} for this average; it restarts from the model", stacklevel=2)
        self._keeper.load(state or {}, to_train)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._join_trainer()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._join_trainer()
        self._keeper.unfollow()  # an earlier run may have ended in an exception
        key = "resume_from_checkpoint"
        checkpoint = next((frame[key] for frame in _trainer_frames() if key in frame), None)
        if checkpoint:
            self._load(checkpoint, to_train=True)
        elif state.global_step:
            raise RuntimeError(
                "the trainer has resumed, but EMACallback cannot tell from where; pass the folder "
                "as trainer.train(resume_from_checkpoint=...)"
            )
        self._keeper.begin_training()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._keeper.follow([self._trainer.optimizer], at_once=False)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._keeper.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._load(state.best_model_checkpoint, to_train=False)
        self._keeper.end_training()
