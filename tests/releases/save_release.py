"""Saves what test_releases.py opens. Run it once for each release, with that release installed:

PYTHONPATH=tests python tests/releases/save_release.py tests/releases/VERSION
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from release_runs import (
    AFTER,
    BEFORE,
    CHECKPOINTED,
    DISTRIBUTED,
    PICKLED,
    RUNS,
    checkpoint,
    sgd_on_16_bits,
    step_16_bits,
)
from release_trainers import TRAINERS, callback_class
from torch.distributed.checkpoint.state_dict import get_state_dict

import tadema
from tadema.posthoc import synthesize


def save_run(name, out):
    """Returns what the run held at the save, and at its end."""
    run = RUNS[name]
    parts = run.start(seed=0)
    for t in BEFORE:
        run.step(parts, t)
    if name == "recorder":
        parts["recorder"].folder = Path("snapshots")  # so that the pickle names no machine's path
        shutil.copytree("snapshots", out / "snapshots")
    if name in CHECKPOINTED:
        torch.save(checkpoint(parts), out / "checkpoints" / f"{name}.pt")
    if name in PICKLED:
        torch.save(parts, out / "pickles" / f"{name}.pt")
    if name in DISTRIBUTED:
        os.symlink(out / "distributed", name)  # its metadata records the path that it is given
        dcp.save(parts, checkpoint_id=f"{name}/{name}")
    saved = run.observe(parts)
    for t in AFTER:
        run.step(parts, t)
    return {"saved": saved, "continued": run.observe(parts)}


def save_sgd_on_16_bits(out):
    model, optimizer = sgd_on_16_bits(seed=0)
    for t in BEFORE:
        step_16_bits(model, optimizer, t)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    os.symlink(out / "distributed", "sgd_on_16_bits")
    dcp.save(state, checkpoint_id="sgd_on_16_bits/sgd_on_16_bits")


def save_callback(trainer, out):
    """One callback is saved by its trainer. Another is pickled, with a ready-made EMA."""
    run, train, kind = RUNS["tanh"], TRAINERS[trainer], callback_class(trainer)
    parts = run.start(seed=0)
    for t in BEFORE:
        run.step(parts, t)
    unused = kind(parts["ema"].schedule, buffers="copy")
    whole = {"model": parts["model"], "callback": kind(parts["ema"]), "unused": unused}
    torch.save(whole, out / "pickles" / f"{trainer}.pt")

    def train_until(last, **options):
        model, callback = run.model(0), kind(parts["ema"].schedule)
        train(model, callback, last, **options)
        return run.observe({"model": model, "ema": callback.ema})

    results = {"saved": train_until(BEFORE[-1], save=trainer), "continued": train_until(AFTER[-1])}
    shutil.copytree(trainer, out / trainer)
    pickled = run.observe(parts)
    train(parts["model"], whole["callback"], len(AFTER))
    return {
        trainer: results,
        f"pickled {trainer}": {"saved": pickled, "continued": run.observe(parts)},
    }


def as_lists(value):
    """torch.save spends some 300 bytes on each tensor."""
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return list(map(as_lists, value)) if isinstance(value, list) else value.tolist()


def main(out):
    for folder in ("checkpoints", "pickles", "distributed"):
        (out / folder).mkdir(parents=True)
    results = {name: save_run(name, out) for name in RUNS}
    save_sgd_on_16_bits(out)
    for trainer in TRAINERS:
        results |= save_callback(trainer, out)
    between = synthesize(out / "snapshots", tadema.schedules.Constant(0.7), max_error=1)
    torch.save(as_lists({**results, "synthesis": between.state_dict}), out / "results.pt")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(destination)
