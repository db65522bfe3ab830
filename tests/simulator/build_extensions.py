"""Builds the CUDA extensions of ./setup.py, and no others, into the folder that is named."""

import sys
from pathlib import Path

import setuptools  # noqa: F401 (it supplies distutils)

# isort: split
from distutils.core import run_setup


def main(folder: str) -> None:
    arguments = ["--quiet", "build_ext", f"--build-lib={folder}"]
    project = run_setup("setup.py", arguments, stop_after="commandline")
    project.ext_modules = [
        extension
        for extension in project.ext_modules
        if any(Path(source).suffix == ".cu" for source in extension.sources)
    ]
    for extension in project.ext_modules:
        extension.optional = False
    project.run_commands()


if __name__ == "__main__":
    main(*sys.argv[1:])
