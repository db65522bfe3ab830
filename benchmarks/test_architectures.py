"""The update on real architectures: back to back, and in a training loop, where caches are cold."""

import peers
import pytest
import torch
from architectures import trainable
from race import micros, quickest, race, race_in_loop, yardstick

import tadema

# Inductor writes a loop for each tensor, and takes many minutes over thousands.
MOST_COMPILED_TENSORS = 1000


@pytest.fixture(scope="module")
def fastest_peers(subject):
    """The three settings, of all the libraries', that did best in a heat."""
    return quickest(subject.device, peers.all_updates(subject.model), 3)


def row(subject, ours, peer):
    times = {"tadema µs": micros(ours), "peer µs": micros(peer)}
    return {"model": subject.name, **times, "lead": round(peer / ours, 2)}


def test_back_to_back(benchmark, record, subject, fastest_peers, threads):
    ema = subject.ema()
    traffic = 3 * sum({id(shadow): shadow.nbytes for shadow in ema.shadows.values()}.values())
    limit, limit_traffic = yardstick(traffic, subject.device)
    rivals = {"peer": fastest_peers, "limit": [limit]}
    ours, times = race(benchmark, subject.device, ema.update, rivals)
    share = round(100 * traffic / ours / (limit_traffic / times["limit"]))
    title = f"Architectures: EMA.update(), {threads} thread{'s' * (threads > 1)}"
    record(title, {**row(subject, ours, times["peer"]), "% of limit": share})


def test_in_a_training_loop(benchmark, record, subject, fastest_peers):
    optimizer = torch.optim.SGD(trainable(subject.model), lr=1e-6, fused=True)

    def train():
        subject.backpropagate()
        optimizer.step()

    times = race_in_loop(benchmark, subject.device, train, subject.ema().update, fastest_peers[:2])
    record("Architectures: EMA.update() in a training loop", row(subject, *times))


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("RMSprop", {}), ("AdamW", {})]
)
def test_optimizer_in_a_training_loop(benchmark, record, subject, fastest_peers, name, options):
    """Every step has new gradient tensors, as after `zero_grad()`."""
    params = trainable(subject.model)
    ours = getattr(tadema.optim, name)(params, lr=1e-6, **options, ema=subject.ema())
    subject.backpropagate()
    steps = peers.torch_steps(name, params, options)
    rivals = [lambda step=step: (step(), fastest_peers[0]()) for step in steps]
    times = race_in_loop(benchmark, subject.device, subject.backpropagate, ours.step, rivals)
    record(f"Architectures: {name} with its average, in a training loop", row(subject, *times))


def test_beside_torch_compile(benchmark, record, subject):
    params = [param.detach() for param in trainable(subject.model)]
    if len(params) > MOST_COMPILED_TENSORS:
        pytest.skip("too slow to compile")
    shadows = [torch.randn_like(param) for param in params]

    def lerp():
        torch._foreach_lerp_(shadows, params, 1 - peers.DECAY)

    torch.compiler.reset()
    rivals = {"eager": [lerp], "compiled": [torch.compile(lerp, fullgraph=True)]}
    ours, times = race(benchmark, subject.device, subject.ema().update, rivals)
    leads = {f"lead over {name}": round(seconds / ours, 2) for name, seconds in times.items()}
    record("Architectures: beside _foreach_lerp_", {"model": subject.name, **leads})
