"""The figures that the benchmarks should reach on an H100.

The one other target, a clean run under compute-sanitizer, is a part of gpu_check.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]  # a benchmark's row, and under "table" the title of its table


@dataclass(frozen=True)
class Target:
    table: str  # the start of its title
    cases: tuple[str, ...]  # the starts of the rows' first values; none for every row
    column: str
    at_least: float = 0
    at_most: float | None = None
    over: str | None = None  # a column to divide by

    def __str__(self) -> str:
        figure = f"{self.column} / {self.over}" if self.over else self.column
        bound = f">= {self.at_least}" if self.at_most is None else f"<= {self.at_most}"
        return f"{figure} {bound}"

    def figure_in(self, row: Figures) -> float | None:
        if not row["table"].startswith(self.table) or not case_of(row).startswith(self.cases or ""):
            return None
        if row.get(self.column) is None or (self.over and not row.get(self.over)):
            return None
        return round(row[self.column] / row[self.over], 3) if self.over else row[self.column]

    def is_met_by(self, figure: float) -> bool:
        return figure >= self.at_least if self.at_most is None else figure <= self.at_most


def case_of(row: Figures) -> str:
    return next((str(value) for key, value in row.items() if key != "table"), "")


LARGE = ("ViT-B/16", "ViT-L/16")
HUGE = ("ViT-L/16", "15 x", "30 x", "60 x")  # from 100M parameters up
TARGETS = [
    Target("Headline", ("ViT-L/16",), "CUDA % of copy", at_least=90),
    Target("Headline", ("AdamW on ViT-L/16",), "CUDA % of copy", at_least=85),
    Target("Headline", ("ResNet-50, fp32",), "CUDA µs", at_most=120),
    Target("Headline", ("ViT-L/16", "AdamW on ViT-L/16"), "Triton µs", at_most=1.1, over="CUDA µs"),
    Target("EMA.update(), ", HUGE, "% of limit", at_least=90),
    Target("ema_update_, ", HUGE, "% of limit", at_least=90),
    Target("Time and memory", HUGE, "% of limit", at_least=90),
    Target("EMA.update(), fp32", ("ResNet-50",), "tadema µs", at_most=120),
    Target("ema_update_, fp32", ("600 tensors",), "lead", at_least=2),
    Target("EMA.update(), ", LARGE, "tadema Triton µs", at_most=1.1, over="tadema µs"),
    Target("tadema.optim.", LARGE, "% of limit", at_least=85),
    Target("EMA.update() under FSDP2", (), "FSDP2 / plain", at_most=1.3),
    Target("EMA.update() under FSDP2", ("300 of",), "lead", at_least=3),
    Target("Training step, GPT-2", ("auto, offloaded",), "added %", at_most=1),
    Target("Training step, GPT-2", ("auto, offloaded",), "added memory, % of model", at_most=5),
    Target('every="auto"', ("0.999:",), "lead", at_least=10),
    Target('every="auto"', ("0.9999:",), "lead", at_least=80),
    Target("shard=True", (), "largest part x ranks", at_most=1.05),
    Target("Time and memory", HUGE, "memory / shadows", at_most=1.01),
]


def verdicts(rows: list[Figures]) -> Iterator[tuple[str, str, str]]:
    """Each figure beside its target."""
    for target in TARGETS:
        for row in rows:
            if (figure := target.figure_in(row)) is not None:
                verdict = "met" if target.is_met_by(figure) else "MISSED"
                yield f"{row['table']}: {case_of(row)}", verdict, f"{figure}; target: {target}"


def unmeasured(rows: list[Figures]) -> Iterator[tuple[str, str, str]]:
    """The targets that no row bears on."""
    for target in TARGETS:
        if all(target.figure_in(row) is None for row in rows):
            yield target.table.strip(", ."), "not measured", f"target: {target}"
