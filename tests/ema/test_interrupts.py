"""Ctrl-C at any point leaves the live weights right, and the average whole and usable."""

import copy
import signal
from contextlib import contextmanager, suppress

import pytest
import torch
from interrupting import handling, interrupt_everywhere
from torch import nn

import tadema
from tadema._weights.interrupts import uninterrupted
from tadema.schedules import Constant

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Pair(nn.Module):
    """One weight for the kernel and one with gaps for the reference, so a write has two parts."""

    def __init__(self, value=0.0):
        super().__init__()
        self.flat = nn.Parameter(torch.full((2,), value))
        self.gapped = nn.Parameter(torch.full((4,), value)[::2])


def put(model, value):
    for param in model.parameters():
        param.data.fill_(value)


def level(tensors):
    """The one value that all elements have."""
    values = {value for tensor in tensors for value in tensor.tolist()}
    assert len(values) == 1, values
    return values.pop()


def started(**options):
    """The average is 0, and the live weights are 8."""
    model = Pair()
    ema = tadema.EMA(model, Constant(0.5), **options)
    put(model, 8)
    return model, ema


def assert_untouched(model, ema):
    assert (level(model.parameters()), level(ema.shadows.values())) == (8, 0)
    ema.update()
    assert (level(model.parameters()), level(ema.shadows.values())) == (8, 4)


def evaluating():
    model, ema = started()

    def action():
        with ema.applied():
            model.flat.data.fill_(-1)

    return action, lambda: assert_untouched(model, ema)


def failing_inside():
    model, ema = started()

    def action():
        with suppress(KeyError), ema.applied():
            raise KeyError

    return action, lambda: assert_untouched(model, ema)


def exporting_through_a_hook():
    model, ema = started()
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(flat=-state["flat"]))
    return ema.averaged_state_dict, lambda: assert_untouched(model, ema)


def updating_after_a_cast():
    model, ema = started()
    model.flat = nn.Parameter(model.flat.double())

    def check():
        assert level(model.parameters()) == 8
        # The reference moves one tensor at a time, and an update cannot be repeated.
        before = {name: level([shadow]) for name, shadow in ema.shadows.items()}
        assert set(before.values()) <= ({4} if ema.step else {0, 4})
        ema.update()
        for name, shadow in ema.shadows.items():
            assert level([shadow]) == (before[name] + 8) / 2

    return ema.update, check


def syncing():
    model, ema = started(sync_every=1)

    def check():
        assert (level(model.parameters()), ema.step) in [(8, 0), (4, 1)]

    return ema.update, check


def overwriting():
    model, ema = started()

    def check():
        assert level(model.parameters()) in (8, 0)

    return ema.copy_to, check


def state_of(model, ema, teacher):
    assert level(model.parameters()) == 8
    return level(ema.shadows.values()), level(teacher.parameters()), ema.step, ema.schedule


def loading():
    teacher = Pair()
    model, ema = started(target=teacher)
    earlier = tadema.EMA(Pair(2.0), Constant(0.5))
    earlier.decay, earlier.step = 0.75, 9
    saved = earlier.state_dict()

    def check():
        assert state_of(model, ema, teacher) in [
            (0, 0, 0, Constant(0.5)),
            (2, 2, 9, Constant(0.75)),
        ]

    return lambda: ema.load_state_dict(saved), check


def loading_a_group():
    group = tadema.EMAGroup(Pair(), [0.5, 0.9])
    saved = tadema.EMAGroup(Pair(2.0), [0.5, 0.9]).state_dict()

    def check():
        assert level(shadow for ema in group for shadow in ema.shadows.values()) in (0, 2)

    return lambda: group.load_state_dict(saved), check


def resetting():
    teacher = Pair()
    model, ema = started(target=teacher)
    ema.update()

    def check():
        assert state_of(model, ema, teacher)[:3] in [(4, 4, 1), (8, 8, 0)]

    return ema.reset, check


@pytest.mark.parametrize(
    "scenario",
    [
        evaluating,
        failing_inside,
        exporting_through_a_hook,
        updating_after_a_cast,
        syncing,
        overwriting,
        loading,
        loading_a_group,
        resetting,
    ],
)
def test_an_interrupt_at_every_point(scenario):
    interrupt_everywhere(scenario)


def test_a_handler_that_exits_again_and_again():
    interrupt_everywhere(evaluating, SystemExit, again_after=20)


def test_the_check_finds_the_gaps_of_an_ordinary_context_manager():
    def scenario():
        weights = [8]

        @contextmanager
        def swapped():
            try:
                weights[0] = 0
                yield
            finally:
                weights[0] = 8

        def action():
            with swapped():
                pass

        def check():
            assert weights == [8]

        return action, check

    with pytest.raises(AssertionError, match="in __enter__"):
        interrupt_everywhere(scenario)


def test_signals_wait_for_a_write_and_their_handlers_come_back():
    calls = []

    def handler(number, frame):
        calls.append(number)

    def write():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.raise_signal(number)
        calls.append("written")
        raise KeyError

    with handling(signal.SIGTERM, handler), handling(signal.SIGUSR1, handler):
        with pytest.raises(KeyError):
            uninterrupted(write)
        assert calls == ["written", signal.SIGTERM, signal.SIGUSR1]
        assert signal.getsignal(signal.SIGTERM) is handler


def test_signals_from_a_timer():
    model, ema = started()
    fired = []

    def interrupt(number, frame):
        fired.append(number)
        raise KeyboardInterrupt

    with handling(signal.SIGALRM, interrupt):
        for microseconds in range(1, 2000, 7):
            fired.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                while not fired:
                    with ema.applied():
                        pass
            except KeyboardInterrupt:
                assert level(model.parameters()) == 8
    assert_untouched(model, ema)


def test_applied_decorates_a_function_and_is_entered_once():
    model, ema = started()
    read = ema.applied()(lambda: level(model.parameters()))
    assert (read(), read()) == (0, 0)
    block = ema.applied()
    with block:
        with pytest.raises(RuntimeError, match="once"), block:
            pass
        assert level(model.parameters()) == 0
    assert_untouched(model, ema)


def drop_in(library):
    pytest.importorskip(library)
    if library == "diffusers":
        from tadema.compat.diffusers import EMAModel as Average
    else:
        from tadema.compat.torch_ema import ExponentialMovingAverage as Average
    model = Pair()
    ema = Average(model.parameters(), decay=0.5)
    put(model, 8)
    return model, ema


def test_torch_emas_block():
    def scenario():
        model, ema = drop_in("torch_ema")

        def action():
            with ema.average_parameters():
                model.flat.data.fill_(-1)

        def check():
            assert (level(model.parameters()), level(ema.shadow_params)) == (8, 0)
            ema.update()  # refused if it still believes itself inside

        return action, check

    interrupt_everywhere(scenario)


@pytest.mark.parametrize("library", ["torch_ema", "diffusers"])
def test_a_drop_ins_swap_by_hand_is_never_left_half_done(library):
    def scenario():
        model, ema = drop_in(library)
        params = list(model.parameters())
        ema.store(params)

        def action():
            ema.copy_to(params)
            ema.restore(params)

        def check():
            if level(params) == 0:
                ema.restore(params)
            assert level(params) == 8

        return action, check

    interrupt_everywhere(scenario)


@pytest.mark.parametrize("library", ["torch_ema", "diffusers"])
def test_a_drop_in_loads_all_or_nothing(library):
    saved = copy.deepcopy(drop_in(library)[1].state_dict())
    saved.update(decay=0.75, shadow_params=[torch.full((2,), 2.0)] * 2)

    def scenario():
        _, ema = drop_in(library)

        def check():
            assert (level(ema.shadow_params), ema.decay) in [(0, 0.5), (2, 0.75)]

        return lambda: ema.load_state_dict(saved), check

    interrupt_everywhere(scenario)
