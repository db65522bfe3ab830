"""Writes a finished study as JSON, Markdown and figures."""

import json
from collections.abc import Sequence
from pathlib import Path

from . import figures, tables
from .store import Store, write_json
from .summary import summarize


def write(stores: Sequence[Store], out: Path) -> str:
    summaries = {store.experiment.name: summarize(store) for store in stores}
    # JSON has no NaN or infinity, which a diverged run's loss may be.
    strict = json.loads(json.dumps(summaries), parse_constant=lambda _: None)
    write_json(out / "results.json", strict)
    figures.loss_curves(summaries, out / "loss.png")
    figures.accuracies(summaries, out / "accuracy.png")
    for store in stores:
        if store.experiment.gan:
            figures.gan_samples(store, out / f"{store.experiment.name}-samples.png")
            figures.gan_embedding(store, out / f"{store.experiment.name}-tsne.png")
    parts = [part for item in summaries.items() for part in tables.sections(*item)]
    text = "\n\n".join([f"# The paper's experiment\n\n{tables.LEGEND}".strip(), *parts]) + "\n"
    (out / "report.md").write_text(text, encoding="utf-8")
    return text
