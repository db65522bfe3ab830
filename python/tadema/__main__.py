"""`python -m tadema`: which back ends work here, and whether they give the right result.

`python -m tadema average` averages saved checkpoints.
`python -m tadema synthesize` makes an average from the snapshots of a run.
"""

import argparse
import sys
import warnings
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from tadema_kernels import FLOATS, choice, ema_update_

from . import average_checkpoints, schedules
from ._disk.selection import listing, select

_DECAY = 0.9
_LENGTH = 5000  # a whole GPU block, and a tail
_LIMIT_ULP = 2


def worst_error_ulp(backend: str) -> float:
    """One update of every pair of dtypes in one list, against float64 arithmetic."""
    generator = torch.Generator().manual_seed(0)
    device = choice.home_device(backend)

    def sample(dtype: torch.dtype) -> torch.Tensor:
        return (1 + 0.99 * torch.rand(_LENGTH, generator=generator)).to(device, dtype)

    shadows = [sample(dtype) for dtype in FLOATS for _ in FLOATS]
    params = [sample(dtype) for _ in FLOATS for dtype in FLOATS]
    exact = [s.double().lerp(p.double(), 1 - _DECAY) for s, p in zip(shadows, params, strict=True)]
    ema_update_(shadows, params, _DECAY, seed=0, backend=backend)
    errors = [  # between 1 and 2, an ulp is eps
        (shadow.double() - right).abs().max() / torch.finfo(shadow.dtype).eps
        for shadow, right in zip(shadows, exact, strict=True)
    ]
    return torch.stack(errors).max().item()


def report() -> bool:
    """Prints a line for each back end, and says whether all that are present passed."""
    print(f"tadema {version('tadema')}, torch {torch.__version__}")
    passed = True
    for name in choice.NAMES:
        if reason := choice.why_missing(name):
            print(f"{name:<10} missing  {reason}")
            continue
        error = worst_error_ulp(name)
        passed &= error <= _LIMIT_ULP
        verdict = "ok" if error <= _LIMIT_ULP else "WRONG"
        print(f"{name:<10} {verdict:<8} {error:.2f} ulp from float64; {choice.describe(name)}")
    return passed


def _schedule_from(words: list[str]) -> schedules.Schedule:
    """The schedule for words such as `Tanh decay=0.9999 tau=50`."""
    name, *pairs = words
    if name not in schedules.BUILT_IN:
        raise ValueError(f"the schedule must be one of {', '.join(schedules.BUILT_IN)}: {name!r}")
    settings = {}
    for pair in pairs:
        key, _, number = pair.partition("=")
        try:
            settings[key] = float(number)
        except ValueError:
            raise ValueError(f"a setting must be NAME=NUMBER, not {pair!r}") from None
    kind = schedules.BUILT_IN[name]
    try:
        return kind(**settings)
    except TypeError:
        usage = " ".join([name, *(f"{field.name}=NUMBER" for field in fields(kind))])
        raise ValueError(
            f"{' '.join(words)!r} lacks or misnames a setting; write {usage}"
        ) from None


def _synthesize(source: str, output: str, schedule: list[str] | None = None, **rest: Any) -> None:
    from . import posthoc  # it needs an extra
    from .posthoc.folder import check_output

    check_output(Path(output))  # before the work
    result = posthoc.synthesize(source, _schedule_from(schedule) if schedule else None, **rest)
    result.save(output)
    print(f"wrote {output}: {result}")


def _average(
    paths: list[str],
    output: str,
    last: int | None = None,
    weights: list[float] | None = None,
    schedule: list[str] | None = None,
    **rest: Any,
) -> None:
    decays = _schedule_from(schedule) if schedule else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the averaging gives them
        shares = select(listing(paths), last, weights, decays)
    average_checkpoints(paths, output, last=last, weights=weights, schedule=decays, **rest)
    for path, share in shares:
        print(f"{share:8.2%}  {path}")
    print(f"wrote {output}")


def _add_schedule(group: Any, example: str) -> None:
    metavar = ("NAME", "SETTING=NUMBER")
    group.add_argument("--schedule", nargs="+", metavar=metavar, help=f"as in: {example}")


def _describe_average(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", help="the checkpoints, or the folder of their run")
    command.add_argument("-o", "--output", required=True, help="the file or folder to write")
    command.add_argument("--last", type=int, metavar="K", help="only the K with the highest steps")
    shares = command.add_mutually_exclusive_group()
    shares.add_argument("--weights", type=float, nargs="+", help="one a checkpoint; default equal")
    _add_schedule(shares, "Constant decay=0.8, where each checkpoint is one update")
    command.add_argument("--key", help="average only the state dict under this key of each file")
    command.add_argument("--overwrite", action="store_true", help="replace an existing output")


def _describe_synthesize(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", help="a folder of snapshots, or the last one to use")
    command.add_argument("output", help="a .safetensors file, or any other name for torch.save")
    target = command.add_mutually_exclusive_group(required=True)
    target.add_argument("--width", type=float, help="the relative width of a power function")
    _add_schedule(target, "Tanh decay=0.9999")
    command.add_argument("--step", type=int, help="a snapshot's step; by default the last")
    command.add_argument("--max-error", type=float, help="refuse a worse fit; by default 0.05")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tadema", description=__doc__)
    commands = parser.add_subparsers()
    for name, summary, describe, run in (
        ("average", "average saved checkpoints", _describe_average, _average),
        ("synthesize", "make an average from snapshots", _describe_synthesize, _synthesize),
    ):
        command = commands.add_parser(name, help=summary, argument_default=argparse.SUPPRESS)
        describe(command)
        command.add_argument(
            "--quiet", dest="progress", action="store_false", help="no progress bar"
        )
        command.set_defaults(run=run)
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if (run := options.pop("run", None)) is None:
        return 0 if report() else 1
    try:
        run(**options)
    except (ImportError, OSError, TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
