"""What only a real card can show: launches, streams, graphs and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_support import ON_BOTH_BACK_ENDS, captured, churn, device_events
from support import FLOATS, assert_near, assert_same, no_sync, oracle_tanh, to_numpy

import tadema
import tadema_kernels as tk
from tadema.compat.swa_utils import AveragedModel

pytestmark = ON_BOTH_BACK_ENDS


@pytest.mark.parametrize("count", [1, 600, 10_000])
def test_launch_count_is_one(kernel, count, record_property):
    shadows = [kernel.full(100, 0, FLOATS[i % 4]) for i in range(count)]
    params = [kernel.full(100, 1) for _ in range(count)]
    kernel.ema_update_(shadows, params, 0.5)
    events = device_events(lambda: kernel.ema_update_(shadows, params, 0.5))
    record_property("launches", len(events))
    assert len(events) == 1, events
    assert "tadema_update" in events[0]
    assert_near(torch.cat(shadows), 0.75)


def test_launch_count_of_a_group(kernel, record_property):
    model = torch.nn.BatchNorm1d(8, device="cuda")
    group = tadema.EMAGroup(model, [0.5, 0.9, 0.99], backend=kernel.backend)
    group.update()
    launches = [event for event in device_events(group.update) if "Memcpy" not in event]
    record_property("launches", len(launches))
    assert len(launches) == 1, launches


def test_the_host_never_waits(kernel):
    model = torch.nn.BatchNorm1d(8, device="cuda")
    ema = tadema.EMA(model, backend=kernel.backend)
    shadows, params, step = [kernel.full(9, 0)], [kernel.full(9, 1)], kernel.full(1, 5)[0]
    with no_sync():
        kernel.tadema_update_(shadows, params, step)
        ema.update()
    assert_near(shadows[0], 1 - oracle_tanh(5))


def test_it_runs_in_the_order_of_the_current_stream(kernel):
    shadow, param = kernel.full(1 << 20, 0), kernel.full(1 << 20, 0)
    kernel.ema_update_([shadow], [param], 0.5)
    torch.cuda.synchronize()
    for expected in (0.5, 0.75):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            param.zero_()
            torch.cuda._sleep(50_000_000)
            param.fill_(1)
            kernel.ema_update_([shadow], [param], 0.5)
        stream.synchronize()
        assert_near(shadow, expected)


def test_a_thread_that_has_made_no_cuda_call(kernel):
    shadow, param = kernel.full(5000, 0), kernel.full(5000, 1)
    kernel.ema_update_([shadow], [param], 0.5)  # so the thread has nothing to do but launch
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel.ema_update_, [shadow], [param], 0.5).result()
    assert_near(shadow, 0.75)


def test_a_graph_outlives_its_plan_and_reads_the_step(kernel):
    shadow, param, step = kernel.full(5000, 0), kernel.full(5000, 1), kernel.full(1, 200)[0]
    kernel.tadema_update_([shadow.clone()], [param], step)  # compiles; the table below is new
    graph = captured(lambda: kernel.tadema_update_([shadow], [param], step.add_(1)))
    others = [kernel.full(3, 0) for _ in range(40)]
    for other in others:  # pushes the plan out of its cache
        kernel.ema_update_([other], [param[:3]], 0.5)
    churn()
    remaining = 1.0
    for t in range(201, 206):
        graph.replay()
        remaining *= oracle_tanh(t)
    assert_near(shadow, 1 - remaining)


@pytest.mark.parametrize("through", ["function", "class"])
def test_replays_round_with_new_bits(kernel, through):
    shadow, param = kernel.full(4096, 1, torch.bfloat16), kernel.full(4096, 1, torch.bfloat16)
    schedule = tadema.schedules.Constant(0.9999)
    ema = tadema.EMA([param], schedule, dtype=torch.bfloat16, backend=kernel.backend)

    def update():
        return ema.update() if through == "class" else kernel.ema_update_([shadow], [param], 0.9999)

    update()
    graph = captured(update)
    param.fill_(2)
    for _ in range(1000):
        graph.replay()
    values = to_numpy(ema.shadows["0"] if through == "class" else shadow)
    assert abs(values.mean() - 1.09517) < 0.003
    assert values.std() < 0.04


def test_a_captured_ema_advances_its_schedule(kernel):
    param = kernel.full(10, 0)
    ema = tadema.EMA([param], tadema.schedules.Tanh(tau=2), backend=kernel.backend)
    ema.update()
    graph = captured(ema.update)
    param.fill_(1)
    churn()
    remaining = 1.0
    for t in range(2, 8):
        graph.replay() if t != 5 else ema.update()
        remaining *= oracle_tanh(t, tau=2)
    assert ema.step == 7
    assert_near(ema.shadows["0"], 1 - remaining)


def test_the_compilers_own_graphs_keep_no_table(kernel):
    """They claim all memory that is allocated while they warm up."""
    shadow, param, step = kernel.full(5000, 0), kernel.full(5000, 1), kernel.full(1, 200)[0]
    for tensor in (shadow, param, step):  # as a module's are; else nothing would be captured
        torch._dynamo.mark_static_address(tensor)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def update():
        tk.tadema_update_([shadow], [param], step.add_(1), backend=kernel.backend)
        return shadow * 2

    remaining = 1.0
    for t in range(201, 206):
        remaining *= oracle_tanh(t)
        assert_near(update(), 2 * (1 - remaining))


def test_a_drop_in_that_counts_on_the_host_is_refused_under_capture(kernel):
    model = torch.nn.Linear(2, 2, device="cuda")
    averaged = AveragedModel(model, device="cuda")
    averaged.update_parameters(model)
    with pytest.raises(RuntimeError, match="freeze the count"):
        captured(lambda: (model.bias.data.add_(0), averaged.update_parameters(model)))


def test_a_plain_callable_is_refused_under_capture(kernel):
    param = kernel.full(10, 0)
    ema = tadema.EMA([param], lambda t: 0.9, backend=kernel.backend)
    with pytest.raises(RuntimeError, match="freeze the decay"):
        captured(lambda: (param.add_(1), ema.update()))
    assert ema.step == 0


def test_a_list_across_devices(kernel):
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    shadows = [torch.zeros(50, device=device) for device in [*devices, "cpu"]]
    params = [torch.ones(50, device=device) for device in [*devices, "cuda"]]
    tk.ema_update_(shadows, params, torch.tensor(0.5, device="cuda"))
    kernel.ema_update_(shadows[1:-1], params[1:-1], 0.0)
    assert torch.cuda.current_device() == 0
    assert_same([shadows[0], shadows[-1]], [torch.full((50,), 0.5)] * 2)
    assert_same(shadows[1:-1], params[1:-1])


def test_the_average_follows_the_model_unless_it_is_placed(kernel):
    model = torch.nn.Linear(3, 3)
    ema = tadema.EMA(model)
    model.cuda()
    ema.update()
    assert ema.shadows["weight"].is_cuda
    ema.to("cpu").update()
    assert ema.shadows["weight"].is_cpu
    live = model.weight.detach().clone()
    with ema.applied(backup_device="cpu"):
        model.weight.data.zero_()
    assert_same(model.weight.detach(), live)


def optimized(kernel, name, **options):
    param = torch.nn.Parameter(kernel.full(5000, 1))
    param.grad = kernel.full(5000, 0.5)
    ema = tadema.EMA([param], tadema.schedules.Tanh(tau=2), backend=kernel.backend)
    return param, ema, getattr(tadema.optim, name)([param], ema=ema, **options)


@pytest.mark.parametrize("name", tadema.optim.__all__)
def test_launch_count_of_an_optimizer_step(kernel, name, record_property):
    _, _, optimizer = optimized(kernel, name)
    optimizer.step()
    launches = [event for event in device_events(optimizer.step) if "Memcpy" not in event]
    record_property("launches", len(launches))
    assert len(launches) == 1, launches


@pytest.mark.parametrize("name", tadema.optim.__all__)
def test_a_captured_step_advances_its_counts_and_reads_its_learning_rate(kernel, name):
    def train(replayed):
        lr = kernel.full(1, 0.01)[0]
        options = {"momentum": 0.9} if name == "SGD" else {"capturable": True}
        param, ema, optimizer = optimized(kernel, name, lr=lr, **options)
        optimizer.step()
        step = captured(optimizer.step).replay if replayed else optimizer.step
        churn()
        for _ in range(5):
            lr *= 0.5
            step()
        assert ema.step == 6
        return param, ema.shadows["0"]

    torch.testing.assert_close(train(True), train(False))


def test_what_a_graph_would_freeze_is_refused(kernel):
    param, _, optimizer = optimized(kernel, "Adam")
    optimizer.step()
    offloaded = tadema.EMA([param], device="cpu")
    for call, message in ((optimizer.step, "capturable=True"), (offloaded.update, "on the CPU")):
        with pytest.raises(RuntimeError, match=message):
            captured(lambda call=call: (param.grad.add_(0), call()))


def test_a_whole_training_step_with_a_group_replays(kernel):
    def train(replayed):
        torch.manual_seed(0)
        model, batch = torch.nn.Linear(64, 64, device="cuda"), kernel.randn(8, 64)
        decays = [tadema.schedules.Tanh(tau=2), tadema.schedules.Constant(0.5)]
        group = tadema.EMAGroup(model, decays, every=2, start_after=1, backend=kernel.backend)
        optimizer = tadema.optim.AdamW(model.parameters(), ema=group, capturable=True)

        def step():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        side = torch.cuda.Stream()  # torch asks for the warm-up of a backward pass to run on one
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        again = captured(step).replay if replayed else step
        for _ in range(6):
            again()
        assert group.step == 9
        return [model.weight, *(member.shadows["weight"] for member in group)]

    torch.testing.assert_close(train(True), train(False))


def test_a_step_under_a_scaler_never_waits(kernel):
    param, ema, optimizer = optimized(kernel, "AdamW", fused=True)
    optimizer.grad_scale, optimizer.found_inf = kernel.full(1, 1)[0], kernel.full(1, 1)[0]
    optimizer.step()
    with no_sync():
        optimizer.step()
    assert ema.step == 0
    assert_near(param, 1)
