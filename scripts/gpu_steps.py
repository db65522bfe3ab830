"""What gpu_check.py and gpu_sweep.py share: a fresh offline build, and steps run against it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch
from gpu_report import Row

ROOT = Path(__file__).resolve().parents[1]
SIMULATED = find_spec("simgpu") is not None  # only under tests/simulator/run.sh


def heading() -> str:
    if SIMULATED:
        return "A REHEARSAL ON THE SIMULATOR, with stand-ins for models. NO TIME HERE IS A GPU'S."
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {time.strftime('%Y-%m-%d')}"


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU; `make gpu-rehearsal` runs this on the simulator")


def architecture() -> str:
    return "{}{}".format(*torch.cuda.get_device_capability())


class Workspace:
    """A new folder under build/, for the build and for each step's log."""

    def __init__(self, name: str) -> None:
        self.folder = ROOT / "build" / name
        self.site = self.folder / "site"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def output_of(self, name: str, suffix: str) -> Path:
        return self.folder / f"{name.replace(' ', '-')}{suffix}"

    def step(
        self,
        name: str,
        command: list[object],
        deadline: float,
        *,
        site: Path | None = None,
        cwd: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> Row:
        """Runs one step against the fresh build, away from the sources, and keeps its log."""
        print(f"{name} ...", flush=True)
        folders = [site or self.site, ROOT / "scripts", os.environ.get("PYTHONPATH")]
        path = os.pathsep.join(map(str, filter(None, folders)))
        log, start = self.output_of(name, ".log"), time.monotonic()
        with log.open("w") as output:
            process = subprocess.Popen(
                [str(part) for part in command],
                cwd=cwd or self.folder,
                env={
                    **os.environ,
                    "PYTHONPATH": path,
                    "PYTHONUNBUFFERED": "1",
                    **(variables or {}),
                },
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = "ok" if process.wait(max(0, deadline - start)) == 0 else "FAILED"
            except subprocess.TimeoutExpired:
                status = "CUT SHORT"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        if status == "FAILED":
            print("\n".join(lines[-40:]), flush=True)
        result = "out of time" if status == "CUT SHORT" else lines[-1].strip("= ")[:90]
        return name, status, f"{time.monotonic() - start:.0f} s; {result}"

    def build(self, deadline: float) -> Row:
        """For this card alone, with the packages at hand."""
        pip = [sys.executable, "-m", "pip", "install", "-v", "--no-index", "--no-deps"]
        install = [*pip, "--no-build-isolation", "--target", self.site, ROOT]
        return self.step(
            "build", install, deadline, variables={"TADEMA_CUDA_ARCHS": architecture()}
        )
