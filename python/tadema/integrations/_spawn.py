"""Brings the averages back from the workers of Lightning's ddp_spawn, ddp_fork and ddp_notebook.

No callback runs in the main process, so two methods of the launcher are extended. They do nothing
more for a trainer without our callback.
"""

from functools import wraps
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from warnings import warn

import torch

from ._callback import keepers_of
from ._keeper import Keeper

_KEY = "tadema"


def _whole_keepers(trainer: Any) -> list[Keeper]:
    """A sharded average cannot exist in the main process, which has no process group."""
    keepers = keepers_of(trainer.callbacks) if trainer.state.fn == "fit" else []
    return [keeper for keeper in keepers if not keeper.shards]


def extend_launcher(package: str) -> None:
    module = import_module(f"{package}.strategies.launchers.multiprocessing")
    launcher = module._MultiProcessingLauncher
    send, receive = launcher.get_extra_results, launcher.update_main_process_results

    @wraps(send)
    def get_extra_results(self: Any, trainer: Any) -> Any:
        extra = send(self, trainer)
        if keepers := _whole_keepers(trainer):
            with NamedTemporaryFile(suffix=".pt", delete=False) as file:  # too large for the pipe
                torch.save([keeper.state_dict(writes=True) for keeper in keepers], file)
            extra[_KEY] = file.name
        return extra

    @wraps(receive)
    def update_main_process_results(self: Any, trainer: Any, extra: dict[str, Any]) -> None:
        receive(self, trainer, extra)
        if _KEY in extra:
            states = torch.load(extra[_KEY], map_location="cpu", weights_only=True)
            Path(extra[_KEY]).unlink()
            for keeper, state in zip(_whole_keepers(trainer), states, strict=False):
                keeper.model = trainer.lightning_module
                try:
                    keeper.load(state, to_train=False)
                except ValueError as error:  # the workers built layers, which Lightning allows
                    warn(f"the average is only in the checkpoints, as {error}", stacklevel=1)

    launcher.get_extra_results = get_extra_results
    launcher.update_main_process_results = update_main_process_results
