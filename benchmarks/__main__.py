"""`python -m benchmarks [SUITE ...]`."""

import importlib
import sys

for suite in sys.argv[1:]:
    for figure in importlib.import_module(f"benchmarks.suites.{suite}").run("cpu"):
        print(
            figure.work,
            "|",
            figure.measure,
            f"| {figure.value:.4g}{figure.unit}",
            "" if figure.met else "MISS",
            {k: f"{v * 1e3:.3g}ms" for k, v in (figure.seconds or {}).items()},
            flush=True,
        )
