"""Run the suites, each in a process of its own, and rewrite `docs/performance.md`."""

import argparse
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import report

SUITES = (
    "packing",
    "moves",
    "attention",
    "training",
    "finetune",
    "devices",
    "vision",
    "prefixes",
    "kernels",
    "steps",
    "models",
    "sentences",
    "trainers",
    "data",
    "mixing",
)
# glibc hands large blocks back to the system at unpredictable times, and the page faults then cost
# ten times the copy. Where memory traffic is what is measured, it keeps them, for every contender.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}


def measure(suite: str, device: str, into: Path) -> None:
    module = importlib.import_module(f"benchmarks.suites.{suite}")
    figures = []
    for figure in module.run(device):
        figures.append(dataclasses.asdict(figure))
        print(report.line(figure), flush=True)
    title = (module.__doc__ or suite).splitlines()[0].rstrip(".")
    record = {"title": title, "machine": report.machine(device), "figures": figures}
    into.write_text(json.dumps(record, default=float))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=gpu)
    parser.add_argument("--dry-run", action="store_true", help="print, but leave the docs alone")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")
    if arguments.device == "cuda" != gpu:
        parser.error("torch finds no CUDA device")
    if arguments.into:
        return measure(arguments.suites[0], arguments.device, arguments.into)
    platforms = "cuda,cpu" if arguments.device == "cuda" else "cpu"
    for suite in arguments.suites or SUITES:
        environment = os.environ | {
            "JAX_PLATFORMS": platforms,
            "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        }
        environment |= KEEP_MEMORY if suite in ("packing", "moves") else {}
        with tempfile.TemporaryDirectory() as folder:
            into = Path(folder, "figures.json")
            command = ["-m", "benchmarks", suite, "--device", arguments.device, "--into", into]
            subprocess.run([sys.executable, *command], env=environment, check=True)
            if not arguments.dry_run:
                report.update(arguments.device, suite, json.loads(into.read_text()), SUITES)


if __name__ == "__main__":
    main()
