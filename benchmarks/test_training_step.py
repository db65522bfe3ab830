"""What an average adds to a whole training step with AdamW, in time and in memory.

On a GPU, whole steps are timed in runs without a sync, so work in the background counts for what
it takes from the step. On a shared CPU whole steps vary by more than an average costs. There the
parts of real steps are timed, and the average's part is set against the step's median. A CPU model
has nothing to offload, and a background thread would only take a core from the step.
"""

import gc
import math
import time
from collections import defaultdict
from functools import cache, partial
from itertools import islice
from statistics import mean, median

import peers
import pytest
import torch
from architectures import ARCHITECTURES
from memory import in_use
from models import MODELS, randomise
from race import SIMULATED, micros, quickest, race_in_loop
from torch import nn

import tadema
from tadema._core.clock import AUTO_WEIGHT

WARM = 10**7  # a step past the warm-up of any decay
GPU_TURNS = 3
MEMORY = "added memory, % of model"


def _gpt2_loss(model, device, batch, length):
    tokens = torch.randint(50_000, (batch, length), device=device)
    return model(tokens, labels=tokens).loss


def _unet_loss(model, device, batch):
    images, times = torch.randn(batch, 3, 32, 32, device=device), torch.ones(batch, device=device)
    return model(images, times).sample.square().mean()


def _resnet_loss(model, device, batch):
    return model(torch.randn(batch, 3, 224, 224, device=device)).logsumexp(1).mean()


# A larger batch makes every share smaller, so each row names its own.
JOBS = {
    "GPT-2": (ARCHITECTURES["GPT-2"].build, _gpt2_loss, {"cpu": (1, 128), "cuda": (8, 1024)}),
    "U-Net": (ARCHITECTURES["U-Net"].build, _unet_loss, {"cpu": (2,), "cuda": (128,)}),
    "ResNet-50": (MODELS["ResNet-50"], _resnet_loss, {"cpu": (4,), "cuda": (128,)}),
}
PACKAGES = {"GPT-2": "transformers", "U-Net": "diffusers", "ResNet-50": "torchvision"}
AVERAGES = {"plain": {}, "fused": {}, "auto": {"every": "auto"}}
ON_A_GPU = {
    "offloaded": {"device": "cpu", "background": True},
    "auto, offloaded": {"every": "auto", "device": "cpu", "background": True},
}


def period(decay):
    """The updates from one pass of every="auto" to the next."""
    return math.ceil(math.log(1 - AUTO_WEIGHT) / math.log(decay))


PERIOD = period(peers.DECAY)


def warm_ema(model, decay=peers.DECAY, **options):
    ema = tadema.EMA(model, decay, **options)
    ema.step = WARM
    return ema


def build(name, device):
    if SIMULATED:
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
    pytest.importorskip(PACKAGES[name])
    with torch.device(device):
        return JOBS[name][0]()


def fastest_peer(model, device):
    """Builds the setting that wins a heat, so that its memory can be measured alone."""

    def numbered():
        for number, update in enumerate(peers.all_updates(model)):
            call = partial(update)
            call.number = number
            yield call

    number = quickest(device, numbered(), 1)[0].number
    return lambda: next(islice(peers.all_updates(model), number, None))


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Run:
    """One model, and for each way to average it, its update and the memory that it takes."""

    def __init__(self, name, device):
        self.name, self.device, self.model = name, device, build(name, device)
        self.batch, self.updates, self.memory = JOBS[name][2][device], {}, {}
        params = list(self.model.parameters())
        self.size = sum(param.nbytes for param in params)
        self.backpropagate()
        self.step = torch.optim.AdamW(params, 1e-6, fused=True).step
        self.step()
        self._add("fastest peer", fastest_peer(self.model, device))
        for way, options in (AVERAGES | (ON_A_GPU if device == "cuda" else {})).items():
            self._add(way, lambda options=options: warm_ema(self.model, **options).update)
        # Its optimizer's states are as large as torch's, so only the average counts as added.
        fused = self.updates.pop("fused").__self__
        self.fused_step = tadema.optim.AdamW(params, 1e-6, ema=fused).step
        self.fused_step()

    def _add(self, way, make):
        """The memory is what it keeps, and on a GPU also what an update needs for a moment."""
        gc.collect()
        before = in_use(self.device)
        update = self.updates[way] = make()
        gc.collect()
        if self.device == "cpu":
            update()
            self.memory[way] = in_use("cpu") - before
            return
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2 * PERIOD - 1):  # so every timed run starts with a pass
            self.step()
            update()
        self.memory[way] = torch.cuda.max_memory_allocated() - before

    def backpropagate(self):
        self.model.zero_grad()
        if SIMULATED:
            loss = sum(param.sum() for param in self.model.parameters())
        else:
            with torch.autocast("cuda", torch.bfloat16, enabled=self.device == "cuda"):
                loss = JOBS[self.name][1](self.model, self.device, *self.batch)
        loss.backward()

    def by_parts(self):
        """Seconds a step without an average, and what each way adds. The ways take turns.

        "auto" rests on most steps, so it is in all of them, and its figure is a mean.
        """
        parts = defaultdict(list)
        for way in ["fastest peer", "plain", "fused"] * PERIOD:
            parts["passes"].append(seconds(self.backpropagate))
            step = self.fused_step if way == "fused" else self.step
            parts["fused" if way == "fused" else "step"].append(seconds(step))
            parts["auto"].append(seconds(self.updates["auto"]))
            if way != "fused":
                parts[way].append(seconds(self.updates[way]))
        added = {way: median(parts[way]) for way in ("fastest peer", "plain")}
        added["fused"] = median(parts["fused"]) - median(parts["step"])
        added["auto"] = mean(parts["auto"])
        return median(parts["passes"]) + median(parts["step"]), added

    def by_whole_steps(self):
        """The same from runs of whole steps, each as long as a cycle of "auto"."""
        ways = {way: [self.step, update] for way, update in self.updates.items()}
        ways = {None: [self.step], **ways, "fused": [self.fused_step]}

        def train(calls):
            for call in [self.backpropagate, *calls] * PERIOD:
                call()
            torch.cuda.synchronize()

        times = defaultdict(list)
        for way in [*ways] * (1 + GPU_TURNS):  # the first turn warms up
            times[way].append(seconds(partial(train, ways[way])) / PERIOD)
        step = {way: median(own[1:]) for way, own in times.items()}
        plain = step.pop(None)
        return plain, {way: own - plain for way, own in step.items()}


@cache
def rows_of(name, device):
    run = Run(name, device)
    step, added = run.by_parts() if device == "cpu" else run.by_whole_steps()
    shared = {"step ms": round(step * 1e3, 1), "batch": " x ".join(map(str, run.batch))}
    return {
        way: {
            "average": way,
            "added ms": round(extra * 1e3, 2),
            "added %": round(100 * extra / step, 2),
            MEMORY: round(100 * run.memory[way] / run.size, 1),
            **shared,
        }
        for way, extra in added.items()
    }


@pytest.mark.parametrize("way", ["fastest peer", *AVERAGES, *ON_A_GPU])
@pytest.mark.parametrize("name", JOBS)
def test_training_step(benchmark, record, device, name, way):
    """The ways share their steps, which the first case of a model runs."""
    if device == "cpu" and way in ON_A_GPU:
        pytest.skip("a model on the CPU has nothing to offload")
    rows = benchmark.pedantic(rows_of, (name, device), rounds=1)
    record(f"Training step, {name}", rows[way])


@pytest.mark.parametrize("decay", [0.999, 0.9999])
def test_mean_cost_of_auto(benchmark, record, device, decay):
    model, steps = build("GPT-2", device), period(decay)
    ema = warm_ema(model, decay, every="auto")
    rivals = quickest(device, peers.all_updates(model), 2)
    randomise(model)
    first = next(iter(ema.shadows))
    before = ema.shadows[first].clone()

    def cycle():
        for _ in range(steps):
            ema.update()

    cycle()
    assert SIMULATED or not torch.equal(ema.shadows[first], before), "a cycle makes no pass"
    ours, peer = race_in_loop(benchmark, device, lambda: None, cycle, rivals, 1)
    times = {"tadema µs": micros(ours / steps), "peer µs": micros(peer)}
    row = {"decay": f"{decay}: one pass in {steps}", **times, "lead": round(peer * steps / ours, 1)}
    record('every="auto" on GPT-2, the mean update beside the fastest peer\'s', row)
