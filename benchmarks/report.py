"""The JSON, the tables and the plot of `docs/performance.md`."""

import json
import os
import platform
import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure as Canvas

from benchmarks.harness import Figure

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- `make bench` writes everything below this line. -->"
HEADER = (
    "| Work | Measure | Median | Quartiles | Target | Times | Compile times |\n"
    "|---|---|---|---|---|---|---|"
)


def machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    return f"{hardware}; jax {version('jax')}, torch {version('torch')}"


def row(figure: Figure) -> str:
    work = figure.work if figure.fill is None else f"{figure.work}, {figure.fill:.0%} real"
    bounds = (("≥", figure.at_least), ("≤", figure.at_most))
    target = " ".join(f"{sign} {n:.4g}{figure.unit}" for sign, n in bounds if n is not None)
    cells = (
        work,
        figure.measure,
        f"**{figure.value:.{4 if figure.unit == '%' and figure.value > 10 else 3}g}{figure.unit}**",
        "" if figure.spread is None else "{:.3g} to {:.3g}".format(*figure.spread),
        target + ("" if figure.met else " **missed**"),
        *(
            ", ".join(map(_time, (x or {}).values()))
            for x in (figure.seconds, figure.compile_seconds)
        ),
    )
    return f"| {' | '.join(cells)} |"


def _time(seconds: float) -> str:
    scale, unit = next(
        x for x in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * x[0] >= 0.9995 or x[0] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}" if seconds else "0"


def update(device: str, suite: str, record: dict, order: tuple[str, ...]) -> None:
    """Replace one suite's figures on one device, and keep the rest."""
    stored = DOCS / "performance.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    results.setdefault(device, {})[suite] = record
    results[device] = {name: results[device][name] for name in order if name in results[device]}
    stored.write_text(json.dumps(results, indent=1) + "\n")
    sections, curves = [], defaultdict(list)
    for device, suites in results.items():
        for record in suites.values():
            figures = [Figure(**fields) for fields in record["figures"]]
            table = "\n".join([HEADER, *map(row, figures)])
            sections.append(f"## {record['title']}\n\n{record['machine']}\n\n{table}\n")
            for figure in figures:
                if figure.fill is not None:
                    curves[f"{figure.work} ({device})\n{figure.measure}"].append(figure)
    page = DOCS / "performance.md"
    page.write_text("\n".join([page.read_text().partition(MARKER)[0] + MARKER + "\n", *sections]))
    _plot({title: points for title, points in curves.items() if len(points) > 1})


def _plot(curves: dict[str, list[Figure]]) -> None:
    rows = max(-(-len(curves) // 3), 1)
    canvas = Canvas(figsize=(12, 3 * rows), layout="constrained")
    for number, (title, points) in enumerate(curves.items(), start=1):
        axes = canvas.add_subplot(rows, 3, number)
        fills = [100 * point.fill for point in points]
        axes.plot(fills, [point.value for point in points], marker="o")
        axes.fill_between(fills, *zip(*(point.spread for point in points), strict=True), alpha=0.2)
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
        axes.set(xlabel="real tokens (%)", ylabel="times as fast", ylim=(0, None))
        axes.set_title(title, fontsize=9)
    canvas.savefig(DOCS / "performance.png", dpi=80)
