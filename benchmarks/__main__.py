"""Run the suites, each in a process of its own, and rewrite `docs/performance.md`."""

import argparse
import dataclasses
import importlib
import os
import subprocess
import sys
import time

import torch

from benchmarks import harness, headlines, report

SUITES = (
    "packing",
    "moves",
    "attention",
    "training",
    "finetune",
    "devices",
    "vision",
    "prefixes",
    "updates",
    "kernels",
    "steps",
    "ports",
    "models",
    "sentences",
    "trainers",
    "data",
    "mixing",
)
WITH_MODELS = ("unchanged", "in_tunix", "fit")
"""The suites that run only when they are named, since they need `make bench-models`."""
# glibc hands large blocks back to the system, and the page faults then cost ten times the copy.
# That would slow the side with the larger arrays, so it keeps them, unless its peak is measured.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}


def measure(suite: str, arguments: argparse.Namespace) -> None:
    """Run the chosen parts of one suite in this process, and store each as soon as it is done."""
    module = importlib.import_module(f"benchmarks.suites.{suite}")
    parts = {f"{suite}.{part.__name__}": part for part in module.PARTS}
    if unknown := set(arguments.names) - {suite, *parts}:
        sys.exit(f"no part is called {', '.join(unknown)}. There are {', '.join(parts)}.")
    whole = [name for name in parts if not arguments.page or name in headlines.PARTS]
    chosen = [x for name in arguments.names for x in (whole if name == suite else [name])]
    harness.most_rounds = arguments.rounds
    for name in dict.fromkeys(chosen):
        start = time.perf_counter()
        figures = []
        for figure in parts[name](arguments.device):
            figures.append(dataclasses.asdict(figure))
            print(report.line(figure), flush=True)
        if figures and not arguments.dry_run:
            record = {"machine": report.machine(arguments.device), "figures": figures}
            report.update(arguments.device, name, record)
        print(f"{name} took {time.perf_counter() - start:.0f} s\n", flush=True)


def succeeds_apart(suite: str, names: list[str], arguments: argparse.Namespace) -> bool:
    environment = os.environ | {
        "JAX_PLATFORMS": "cuda,cpu" if arguments.device == "cuda" else "cpu",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    environment |= {} if suite == "trainers" else KEEP_MEMORY
    options = ["--here", "--device", arguments.device]
    options += ["--page"] * arguments.page + ["--dry-run"] * arguments.dry_run
    options += ["--rounds", str(arguments.rounds)] if arguments.rounds else []
    command = [sys.executable, "-m", "benchmarks", *names, *options]
    return subprocess.run(command, env=environment).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="SUITE[.PART]",
        help=f"any of {', '.join(SUITES)} (default: all), or one part, as performance.json has it",
    )
    gpu = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=("cpu", "cuda"), default=gpu)
    add("--page", action="store_true", help="of each suite, only the parts that the page shows")
    add("--rounds", type=int, help="the most rounds for slow work; quick work fills its seconds")
    add("--dry-run", action="store_true", help="print, but leave the docs alone")
    add("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    shown = {name.partition(".")[0] for name in headlines.PARTS}
    by_suite: dict[str, list[str]] = {}
    for name in arguments.names or [x for x in SUITES if x in shown or not arguments.page]:
        by_suite.setdefault(name.partition(".")[0], []).append(name)
    if unknown := set(by_suite) - {*SUITES, *WITH_MODELS}:
        parser.error(f"no suite is called {', '.join(unknown)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if arguments.device == "cuda" != gpu:
        parser.error("torch finds no CUDA device")
    if arguments.here:
        return measure(*by_suite, arguments)
    failed = [x for x, names in by_suite.items() if not succeeds_apart(x, names, arguments)]
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
