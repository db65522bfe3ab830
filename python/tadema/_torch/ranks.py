"""What the ranks of a run share without a collective."""

from contextlib import suppress
from typing import Any

from torch import distributed


def default_store() -> Any:
    """The key-value store through which the ranks met."""
    return distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> int:
    """The same on ranks that are at the same point of a program."""
    group: Any = distributed.group.WORLD
    with suppress(AttributeError, RuntimeError):  # not every back end counts them
        return int(group._get_sequence_number_for_group())
    return 0
