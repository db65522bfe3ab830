"""EMAGroup and tadema.posthoc, beside the alternatives."""

import os
from functools import partial

import peers
import pytest
import torch
from models import build, randomise
from race import quickest, race

import tadema
from tadema.schedules import PowerFunction

WIDTHS = (0.05, 0.1)
SNAPSHOTS, INTERVAL = 6, 2
HAS_PEER = "ema-pytorch" in peers.INSTALLED  # without it, post-hoc averages are timed alone
each_model = pytest.mark.parametrize("name", ["MobileNetV3-Small", "ResNet-50"])


def row(name, ours, rivals, unit="µs"):
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    times = {f"{who} {unit}": round(s * scale) for who, s in {"tadema": ours, **rivals}.items()}
    lead = round(min(rivals.values()) / ours, 2) if rivals else None
    return {"model": name, **times, "lead": lead}


def in_turn(calls):
    for call in calls:
        call()


@each_model
def test_four_averages(benchmark, record, device, name, monkeypatch):
    monkeypatch.setattr("race.TURNS", {"cpu": 9, "cuda": 5})  # a turn runs up to 40 rival averages
    model = build(name, device)
    decays = [0.9, 0.99, 0.999, 0.9999]
    group, separate = tadema.EMAGroup(model, decays), [tadema.EMA(model, d).update for d in decays]
    rivals = {
        peer: quickest(
            device,
            (partial(in_turn, four) for four in zip(*map(updates, [model] * 4), strict=True)),
            2,
        )
        for peer, updates in peers.INSTALLED.items()
    }
    randomise(model)
    rivals["separate"] = [partial(in_turn, separate)]
    ours, times = race(benchmark, device, group.update, rivals)
    own = {"lead over four EMAs": round(times.pop("separate") / ours, 2)}
    record("Four averages, fp32", {**row(name, ours, times), **own})


def our_recorder(model, folder, interval):
    posthoc = pytest.importorskip("tadema.posthoc", exc_type=ImportError)
    return posthoc.Recorder(tadema.EMAGroup(model, map(PowerFunction, WIDTHS)), folder, interval)


def their_recorder(model, folder, interval, **options):
    return pytest.importorskip("ema_pytorch").PostHocEMA(
        model,
        sigma_rels=WIDTHS,
        update_every=1,
        checkpoint_every_num_steps=interval,
        checkpoint_folder=folder,
        **options,
    )


@each_model
def test_posthoc_update(benchmark, record, device, name, tmp_path):
    """Between snapshots."""
    model = build(name, device)
    ours = our_recorder(model, tmp_path / "ours", 10**9)
    theirs = [their_recorder(model, tmp_path / "theirs", 10**9).update] if HAS_PEER else []
    randomise(model)
    update = partial(in_turn, [ours.group.update, ours.record])
    times = race(benchmark, device, update, {"PostHocEMA": theirs} if theirs else {})
    record("Post-hoc update, two averages", row(name, *times))


@each_model
def test_posthoc_synthesis(benchmark, record, name, tmp_path, monkeypatch):
    """From the page cache. The peer's snapshots are in its default fp16, and in fp32 as ours."""
    monkeypatch.setattr("race.TURNS", {"cpu": 3})  # a call takes up to seconds
    model = build(name, "cpu")
    ours = our_recorder(model, tmp_path / "ours", INTERVAL)
    theirs = [
        their_recorder(model, tmp_path / str(dtype), INTERVAL, checkpoint_dtype=dtype)
        for dtype in (torch.float16, torch.float32)
        if HAS_PEER
    ]
    for _ in range(SNAPSHOTS * INTERVAL):
        randomise(model)
        in_turn([ours.group.update, ours.record, *(peer.update for peer in theirs)])
    os.sync()  # or writing the files back would compete with the race
    synthesize = partial(tadema.posthoc.synthesize, ours.folder, width=0.2, progress=False)
    rivals = {"PostHocEMA": [partial(peer.synthesize_ema_model, sigma_rel=0.2) for peer in theirs]}
    times = race(benchmark, "cpu", synthesize, rivals if theirs else {})
    record(f"Post-hoc synthesis, {SNAPSHOTS} snapshots of two averages", row(name, *times, "ms"))
    for path in tmp_path.glob("*/*"):  # gigabytes, which pytest would keep
        path.unlink()
