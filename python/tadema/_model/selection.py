"""Which of a model's tensors an EMA tracks."""

from collections.abc import Callable, Collection, Iterable

from tadema_kernels import is_strided

from .pairing import listed, pair_by_name
from .patterns import Patterns
from .tensors import ModelTensors

Include = str | Iterable[str] | Callable[[str], bool] | None
BUFFER_MODES = ("average", "copy", "ignore")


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

    def _admitted(self, model: ModelTensors, places: Iterable[int]) -> list[int]:
        """Those that the filters other than `trainable_only` let through."""
        ignored = model.buffers
        if self.buffers != "ignore":  # a sparse one is structure, such as a graph, and stays live
            ignored = {i for i in ignored if not is_strided(model.tensor(i))}
        places = [i for i in places if i not in ignored] if ignored else list(places)
        if self.include is None:
            return places
        includes = self.include if callable(self.include) else Patterns(self.include).matching
        return [i for i in places if any(map(includes, model.names_of(i)))]

    def copied(self, model: ModelTensors) -> set[int]:
        """The places that are copied rather than averaged."""
        return model.exact | model.buffers if self.buffers == "copy" else model.exact

    def first_choice(self, model: ModelTensors) -> tuple[list[int], list[int]]:
        """The places to track, and those that wait to be trained. Raises if a filter is empty."""
        if not model.names:
            raise ValueError("there is no tensor to average; was the iterator already used up?")
        if isinstance(self.include, list):
            used = set().union(*map(Patterns(self.include).matching, model.index))
            if unused := [pattern for pattern in self.include if pattern not in used]:
                raise ValueError(
                    f"include pattern {unused[0]!r} matches none of {listed(model.index)}"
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
