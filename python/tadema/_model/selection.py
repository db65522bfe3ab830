"""Which of a model's tensors an EMA tracks."""

from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from tadema_kernels import is_strided

from .pairing import listed, pair_by_name
from .tensors import ModelTensors

Include = str | Iterable[str] | Callable[[str], bool] | None
BUFFER_MODES = ("average", "copy", "ignore")


def _matches(name: str, pattern: str) -> bool:
    """A glob on the whole name, or the name of a submodule."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


class Selection:
    def __init__(self, buffers: str, include: Include, trainable_only: bool) -> None:
        if buffers not in BUFFER_MODES:
            raise ValueError(f"buffers must be one of {BUFFER_MODES}, not {buffers!r}")
        if include is not None and not callable(include):
            many = isinstance(include, Iterable) and not isinstance(include, str)
            include = list(include) if many else [include]  # type: ignore[list-item]
            if not all(isinstance(item, str) for item in include):
                raise TypeError("include takes name patterns, or a function of a name")
        self.buffers, self.trainable_only = buffers, trainable_only
        self.include: list[str] | Callable[[str], bool] | None = include

    def _includes(self, name: str) -> bool:
        if isinstance(self.include, list):
            return any(_matches(name, pattern) for pattern in self.include)
        return self.include is None or bool(self.include(name))

    def _admitted(self, model: ModelTensors, places: Iterable[int]) -> list[int]:
        """Those that the filters other than `trainable_only` let through."""
        ignored = model.buffers
        if self.buffers != "ignore":  # a sparse one is structure, such as a graph, and stays live
            ignored = {i for i in ignored if not is_strided(model.tensor(i))}
        places = [i for i in places if i not in ignored] if ignored else list(places)
        if self.include is None:
            return places
        return [i for i in places if any(map(self._includes, model.names_of(i)))]

    def copied(self, model: ModelTensors) -> set[int]:
        """The places that are copied rather than averaged."""
        return model.exact | model.buffers if self.buffers == "copy" else model.exact

    def first_choice(self, model: ModelTensors) -> tuple[list[int], list[int]]:
        """The places to track, and those that wait to be trained. Raises if a filter is empty."""
        if not model.names:
            raise ValueError("there is no tensor to average; was the iterator already used up?")
        for pattern in self.include if isinstance(self.include, list) else ():
            if not any(_matches(name, pattern) for name in model.index):
                raise ValueError(
                    f"include pattern {pattern!r} matches none of {listed(model.index)}"
                )
        chosen, waiting = self._admitted(model, range(len(model.names))), []
        if self.trainable_only:
            waiting = [
                i for i in chosen if not (i in model.buffers or model.tensor(i).requires_grad)
            ]
            chosen = sorted(set(chosen).difference(waiting))
            if model.buffers.issuperset(chosen):
                raise ValueError(
                    "trainable_only leaves no parameter: none selected requires a gradient"
                )
        if not chosen:
            raise ValueError(f"include and buffers leave none of {listed(model.index)}")
        return chosen, waiting

    def match(
        self, tracked: Collection[str], model: ModelTensors, where: str
    ) -> tuple[list[int], list[int]]:
        """The places of the tracked names, and of the parameters that `trainable_only` left out."""
        waiting: list[int] = []

        def unexpected(others: list[int]) -> list[int]:
            admitted = self._admitted(model, others)
            if not self.trainable_only:
                return admitted
            waiting.extend(i for i in admitted if i not in model.buffers)
            return [i for i in admitted if i in model.buffers]

        places = pair_by_name(tracked, model.index, model.names, where, unexpected)
        return list(dict.fromkeys(places)), waiting
