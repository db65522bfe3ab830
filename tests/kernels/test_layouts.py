"""Sizes, offsets and strides: every element once, and no byte beside."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, assert_near, assert_same, clones, oracle_update, to_numpy

import tadema_kernels as tk

# 128-bit packs of each dtype, CPU vectors and splits, a block's threads, and one and two blocks.
EDGES = sorted({n + d for n in (2, 4, 8, 16, 32, 64, 256, 2048, 4096, 8192) for d in (-1, 0, 1)})


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
@pytest.mark.parametrize(("shadow_offset", "param_offset"), [(16, 16), (1, 16), (16, 3), (5, 2)])
def test_lengths_at_each_edge_leave_their_neighbours(kernel, dtype, shadow_offset, param_offset):
    bases = [kernel.full(n + 40, 8, dtype) for n in EDGES]
    shadows = [base[shadow_offset:][:n] for base, n in zip(bases, EDGES, strict=True)]
    # Each parameter ends where its allocation does, so the sanitizers see a read past it.
    params = [kernel.full(n + param_offset, 16, dtype)[param_offset:] for n in EDGES]
    kernel.ema_update_(shadows, params, 0.75)
    for base, n in zip(bases, EDGES, strict=True):
        expected = torch.full_like(base, 8)
        expected[shadow_offset:][:n] = 10 if dtype.is_floating_point else 16
        assert_same(base, expected)


@pytest.mark.parametrize(
    "shapes", [[], [(0,)], [(0,), (3,)], [(3,), (2, 0)], [(0,)] * 70 + [(), (5,)] + [(0, 4)] * 70]
)
def test_empty_and_zero_dimensional_tensors(engine, shapes):
    shadows = [torch.zeros(shape, device=engine.device) for shape in shapes]
    engine.ema_update_(shadows, [torch.ones_like(shadow) for shadow in shadows], 0.75)
    assert_same(shadows, [torch.full(shape, 0.25) for shape in shapes])


def test_ten_thousand_tensors_make_one_launch(kernel):
    count = 130 if kernel.interpreted else 10_000
    shadows = tuple(kernel.full(3, 0, FLOATS[i % 4]) for i in range(count))
    params = tuple(kernel.full(3, i % 8, FLOATS[i % 3]) for i in range(count))
    table = tk.Table([shadows], params, backend=kernel.backend)
    assert (len(table.launchers), table.leftovers) == (1, None)
    kernel.ema_update_(shadows, params, 0.75)
    assert_same(torch.cat(shadows), torch.cat(params) / 4)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


LAYOUTS = {
    "plain": lambda t: t,
    "channels_last": channels_last,
    "transposed": lambda t: t.mT.contiguous().mT,
    "stride 2": lambda t: torch.stack([t, t], -1)[..., 0],
    "conjugated": lambda t: t.conj().resolve_conj().conj(),
    "negated": lambda t: torch._neg_view(-t),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shadow_layout", LAYOUTS)
@pytest.mark.parametrize("param_layout", LAYOUTS)
def test_any_two_layouts(engine, dtype, shadow_layout, param_layout):
    shadow = LAYOUTS[shadow_layout](engine.randn(2, 3, 4, 5, dtype=dtype))
    param = LAYOUTS[param_layout](engine.randn(2, 3, 4, 5, dtype=dtype))
    expected = oracle_update(to_numpy(shadow), to_numpy(param), 0.9)
    engine.ema_update_([shadow], [param], 0.9)
    assert_near(shadow, expected)


def test_matching_dense_layouts_stay_on_the_kernel():
    odd_stride = torch.zeros(12).as_strided((3, 1, 4), (4, 99, 1))
    shadows = (channels_last(torch.zeros(2, 3, 4, 5)), torch.zeros(3, 4).T, odd_stride)
    params = (channels_last(torch.ones(2, 3, 4, 5)), torch.ones(3, 4).T, torch.ones(3, 1, 4))
    assert tk.Table([shadows], params, backend="cpu").leftovers is None


def test_interleaved_shadows_and_a_shared_parameter(engine):
    base, param = engine.full(10, 0), engine.full(1, 1).expand(5)
    engine.ema_update_([base[::2], base[1::2]], [param, param], 0.75)
    assert_same(base, engine.full(10, 0.25))


def test_a_tensor_may_be_its_own_shadow(engine):
    tensor = engine.randn(9)
    before = tensor.clone()
    engine.ema_update_([tensor], [tensor], 0.3)
    assert_same(tensor, before)


def test_a_reused_list_is_read_afresh(engine):
    shadow, param = engine.full(6, 0), engine.full(6, 1)
    engine.ema_update_([shadow], [param], 0.5)
    shadow.data, param.data = shadow.double().view(2, 3), engine.full(6, 2.5).view(3, 2).T
    engine.ema_update_([shadow], [param], 0.5)
    assert_near(shadow, 1.5)
    number = torch.tensor([1 + 1j], device=engine.device)
    real, both = engine.full(1, 0), torch.zeros_like(number)
    for view in (lambda t: t.view(1), torch.conj):  # at one address, often as one Python object
        engine.ema_update_([both], [view(number)], 0.0)
        engine.ema_update_([real], [view(number).imag], 0.0)
    assert (both.item(), real.item()) == (1 - 1j, -1)


def test_data_that_is_not_aligned_to_its_dtype():
    shadow = torch.frombuffer(bytearray(4 * 100 + 1), dtype=torch.float32, offset=1)
    tk.ema_update_([shadow], [torch.ones(100)], 0.75)
    assert shadow.tolist() == [0.25] * 100


@st.composite
def views(draw, shape):
    """The length of a base tensor, and the `as_strided` arguments of a view into it."""
    order = draw(st.permutations(range(len(shape))))
    step, offset = draw(st.sampled_from([1, 1, 1, 2])), draw(st.sampled_from([0, 0, 1, 3, 8]))
    strides = [0] * len(shape)
    for dim in order:
        strides[dim], step = step, step * max(shape[dim], 1)
    return offset + step, (shape, strides, offset)


@st.composite
def pairs(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 16, 65]), max_size=3))
    shape = shape if math.prod(shape) < 20_000 else shape[1:]
    family = draw(
        st.sampled_from([FLOATS, FLOATS, [torch.complex64, torch.complex128], [torch.int32]])
    )
    shadow = draw(views(shape))
    param = shadow if draw(st.booleans()) else draw(views(shape))
    return [(draw(st.sampled_from(family)), *view) for view in (shadow, param)]


@given(st.lists(pairs(), max_size=5), st.floats(0, 1), st.integers(0, 2**64 - 1))
def test_random_lists_of_views_match_the_reference(kernel, specs, decay, seed):
    def make(side):
        return [kernel.randn(spec[side][1], dtype=spec[side][0]) for spec in specs]

    def view(bases, side):
        return [base.as_strided(*spec[side][2]) for base, spec in zip(bases, specs, strict=True)]

    shadows, params = make(0), make(1)
    expected = clones(shadows)
    tk.reference.ema_update_(view(expected, 0), view(params, 1), decay, seed=seed)
    kernel.ema_update_(view(shadows, 0), view(params, 1), decay, seed=seed)
    assert_same(shadows, expected)


@pytest.mark.parametrize("backend", ["cpu", "foreach", "reference"])
def test_there_is_no_model_sized_temporary(backend):
    shadow, param = torch.zeros(1 << 23, dtype=torch.bfloat16), torch.ones(1 << 23)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tk.ema_update_([shadow], [param], 0.75, backend=backend)
    largest = max((event.self_cpu_memory_usage for event in profile.events()), default=0)
    assert largest < shadow.nbytes / 16
    assert shadow.min() == shadow.max() == 0.25


@pytest.mark.slow
@pytest.mark.not_simulated("interpreting 2^31 elements takes too long")
@pytest.mark.parametrize(
    "kernel",
    ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton"))],
    indirect=True,
)
def test_a_tensor_of_over_2_to_the_31_elements(kernel):
    length = 2**31 + 4099
    shadow, param = kernel.full(length, 0, torch.bfloat16), kernel.full(length, 1, torch.bfloat16)
    param[-1] = 2
    kernel.ema_update_([shadow], [param], 0.75)
    assert shadow[-1] == 0.5
    assert [bound.item() for bound in shadow[:-1].aminmax()] == [0.25, 0.25]


def test_a_tensor_may_be_its_own_shadow_under_another_stride_of_a_single_row(engine):
    param = engine.randn(1, 4)
    before = param.clone()
    engine.ema_update_([param.as_strided((1, 4), (9, 1))], [param], 0.5)
    assert torch.equal(param, before)
