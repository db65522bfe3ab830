"""Turns what gpu_journal.py wrote into rows of the report."""

import json
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpu_targets import Figures

Row = tuple[str, str, str]  # what was checked, its status, and the result
Entry = dict[str, Any]

# A test counts for each feature that has a pattern in its name, or else for "other".
FEATURES = {
    "kernels": ["kernels/"],
    "EMA": ["ema/"],
    "fused optimizers": ["optim/", "optimizer_step", "captured_step"],
    "GradScaler": ["scaler", "scaled_gradients"],
    "EMAGroup": ["test_group.py", "a_group"],
    "post-hoc": ["posthoc"],
    "drop-ins": ["drop_in", "compat/"],
    "callbacks": ["callback"],
    "offload": ["test_staging.py"],
    "sharding": ["distributed/"],
    "torch.compile": ["test_compile.py", "compilers_own"],
    "CUDA graphs": ["test_gpu.py*graph", "capture", "replays"],
}
# The packages that may be absent, and what is lost with each.
OPTIONAL = {
    "timm": "its drop-in, and its times as a peer",
    "diffusers": "its drop-in, also under FSDP2, and its times as a peer",
    "ema_pytorch": "its drop-in, and its times as a peer, PostHocEMA's too",
    "torch_ema": "its drop-in, and its times as a peer",
    "lightning": "its callback",
    "transformers": "its callback",
    "accelerate": "the transformers callback",
    "safetensors": "post-hoc averages",
    "tqdm": "post-hoc averages",
}


def read(journal: Path) -> list[Entry]:
    lines = journal.read_text("utf-8").splitlines() if journal.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def absent_packages() -> Iterator[Row]:
    for package, loss in OPTIONAL.items():
        if not find_spec(package):
            yield f"{package} is not installed", "left out", loss


def features(entries: list[Entry]) -> Iterator[Row]:
    outcomes: dict[str, Counter[str]] = {feature: Counter() for feature in FEATURES}
    for entry in entries:
        own = [
            feature
            for feature, patterns in FEATURES.items()
            if any(fnmatch(entry["test"], f"*{pattern}*") for pattern in patterns)
        ]
        for feature in own or ["other"]:
            outcomes.setdefault(feature, Counter())[entry["outcome"]] += 1
    for feature, counts in outcomes.items():
        status = "FAILED" if counts["failed"] else "ok" if counts["passed"] else "left out"
        result = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        yield f"tests: {feature}", status, result or "no test ran"


def launch_counts(entries: list[Entry]) -> Iterator[Row]:
    """As torch's profiler counted them in the tests."""
    for entry in sorted(entries, key=lambda entry: entry["test"]):
        if "launches" in entry:
            status = "ok" if entry["outcome"] == "passed" else "FAILED"
            yield entry["test"].rpartition("::")[2], status, f"launches: {entry['launches']}"


def skips(part: str, entries: list[Entry]) -> Iterator[Row]:
    reasons = Counter(entry["reason"] for entry in entries if "reason" in entry)
    for reason, count in sorted(reasons.items()):
        yield f"{part}: {count} skipped", "left out", reason[:160]


def figures(entries: list[Entry]) -> list[Figures]:
    return [entry["figures"] for entry in entries if "table" in entry.get("figures", ())]


def timings(entries: list[Entry]) -> Iterator[Row]:
    for row in figures(entries):
        shown = (
            f"{key} {value}" for key, value in row.items() if key != "table" and value is not None
        )
        yield row["table"], "measured", ", ".join(shown)
