"""Times rival ways of doing one job in turns, so that all meet the same state of the machine."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from itertools import chain, count
from operator import itemgetter

import torch

Call = Callable[[], object]
SIMULATED = find_spec("simgpu") is not None  # only under tests/simulator/run.sh
TURNS = {"cpu": 15, "cuda": 5}
TURN_SECONDS = 0.02
# A race that would take longer than this has fewer turns, down to the least.
RACE_SECONDS, LEAST_TURNS = 4, 5
OUT_OF_REACH = 1.5  # times the best of a heat


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _turns(seconds_a_turn: float, most: int, seconds: float = RACE_SECONDS) -> int:
    return min(most, max(LEAST_TURNS, int(seconds / seconds_a_turn)))


def micros(seconds: float) -> int:
    return round(seconds * 1e6)


class _Contender:
    """A sample is one call on the CPU. On a GPU it is a turn's worth, back to back, and a sync."""

    def __init__(self, call: Call, device: str) -> None:
        self.call, self.on_gpu, self.batch = call, device == "cuda", 1
        self.estimate = min(_seconds(self.sample) for _ in range(2))
        calls = int(TURN_SECONDS / self.estimate)
        self.batch, self.samples_a_turn = (max(1, calls), 2) if self.on_gpu else (1, max(2, calls))
        self.timed = self.sample if self.on_gpu else call
        self.seconds: list[float] = []

    def sample(self) -> None:
        for _ in range(self.batch):
            self.call()
        if self.on_gpu:
            torch.cuda.synchronize()

    def take_turn(self) -> None:
        self.timed()
        self.seconds += [_seconds(self.timed) / self.batch for _ in range(self.samples_a_turn)]


def race(
    benchmark, device: str, ours: Call, rivals: Mapping[str, Iterable[Call]], turns: int = 15
) -> tuple[float, dict[str, float]]:
    """Median seconds a call: ours, as pytest-benchmark timed it, and each rival's best setting.

    In a turn, a contender takes one untimed sample, and then timed ones for `TURN_SECONDS`.
    """
    others = {name: [_Contender(call, device) for call in calls] for name, calls in rivals.items()}
    we, rounds = _Contender(ours, device), count()
    everyone = [we, *chain.from_iterable(others.values())]
    turn = sum(max(TURN_SECONDS, 3 * contender.estimate) for contender in everyone)

    def before_our_sample() -> None:
        if next(rounds) % we.samples_a_turn == 0:
            for contender in everyone[1:]:
                contender.take_turn()
            we.timed()

    turns = _turns(turn, min(turns, TURNS[device]))
    benchmark.pedantic(we.timed, setup=before_our_sample, rounds=turns * we.samples_a_turn)
    best = {
        name: min(statistics.median(contender.seconds) for contender in settings)
        for name, settings in others.items()
    }
    return benchmark.stats.stats.median / we.batch, best


def median_seconds(call: Call, device: str) -> float:
    """The time of a call that has no rival."""
    contender = _Contender(call, device)
    for _ in range(TURNS[device]):
        contender.take_turn()
    return statistics.median(contender.seconds)


def quickest(device: str, calls: Iterable[Call], count: int) -> list[Call]:
    """A heat, which spares a race the contenders that cannot win, and frees them as it goes."""
    best: list[tuple[float, Call]] = []
    for call in calls:
        call()  # the first may allocate, or only copy
        best = sorted([*best, (_Contender(call, device).estimate, call)], key=itemgetter(0))
        best = [entry for entry in best[:count] if entry[0] <= OUT_OF_REACH * best[0][0]]
    return [call for _, call in best]


def race_in_loop(
    benchmark,
    device: str,
    before: Call,
    ours: Call,
    rivals: Iterable[Call],
    seconds: float = RACE_SECONDS,
) -> tuple[float, float]:
    """Median seconds, ours and the best rival's, where each call follows an untimed `before`."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[Call, list[float]] = {rival: [] for rival in rivals}

    def finished(call: Call) -> Call:
        return lambda: (call(), wait())

    def rivals_turns() -> None:
        for rival, own in times.items():
            finished(before)()
            own.append(_seconds(finished(rival)))
        finished(before)()

    turns = _turns(_seconds(rivals_turns), 200, seconds)
    ours()
    benchmark.pedantic(finished(ours), setup=rivals_turns, rounds=turns)
    return benchmark.stats.stats.median, min(statistics.median(own[1:]) for own in times.values())


def yardstick(traffic: int, device: str) -> tuple[Call, int]:
    """The call that stands for the memory limit, and the bytes that it moves.

    On a GPU it is a large copy. On the CPU it is `lerp_` on one flat tensor with the same traffic
    as the job, so that it enjoys the caches as much.
    """
    if device == "cuda":
        source = torch.randn(1 << (16 if SIMULATED else 28), device=device)
        copy = torch.empty_like(source)
        return lambda: copy.copy_(source), 2 * source.nbytes
    shadow, param = torch.randn(traffic // 12), torch.randn(traffic // 12)
    return lambda: shadow.lerp_(param, 0.001), 3 * shadow.nbytes
