"""The JSON, the tables and the plot of `docs/performance.md`."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure as Canvas

from benchmarks.harness import Figure
from benchmarks.headlines import CURVES, TABLES, Headline

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- `make bench` writes everything below this line. -->"


def machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    return f"{hardware}; jax {version('jax')}, torch {version('torch')}"


def line(figure: Figure) -> str:
    """A figure as the terminal shows it, with its goal."""
    bounds = (("at least", figure.at_least), ("at most", figure.at_most))
    goals = [f"; goal {words} {n:.4g}" for words, n in bounds if n is not None]
    missed = "" if figure.met else ", missed"
    return f"{figure.full_work}: {figure.measure}: {_value(figure)}{''.join(goals)}{missed}"


def update(device: str, suite: str, record: dict, order: tuple[str, ...]) -> None:
    """Replace one suite's figures on one device, and keep the rest."""
    results = stored()
    results.setdefault(device, {})[suite] = record
    results[device] = {name: results[device][name] for name in order if name in results[device]}
    (DOCS / "performance.json").write_text(json.dumps(results, indent=1) + "\n")
    page = DOCS / "performance.md"
    page.write_text(f"{page.read_text().partition(MARKER)[0]}{MARKER}\n\n{tables(results)}")
    _plot(results)


def stored() -> dict:
    return json.loads((DOCS / "performance.json").read_text())


def figures_of(suites: dict) -> list[Figure]:
    return [Figure(**fields) for record in suites.values() for fields in record["figures"]]


def tables(results: dict) -> str:
    """The headline figures, with a column for each device."""
    columns = {device.upper(): figures_of(suites) for device, suites in results.items()}
    lines = []
    for device, suites in results.items():
        machines = dict.fromkeys(record["machine"] for record in suites.values())
        lines.append(f"- {device.upper()}: {' and '.join(machines)}")
    for title, headlines in TABLES.items():
        rows = [("Work", "Compared with", *columns), ("---",) * (2 + len(columns))]
        rows += [
            (x.work, x.against, *(_cell(x.find(figures)) for figures in columns.values()))
            for x in headlines
        ]
        lines += ["", f"### {title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def _cell(found: list[Figure]) -> str:
    if not found:
        return "not measured"
    (figure,) = found
    if figure.seconds is None:
        return f"**{_value(figure)}**"
    kind = "as fast" if "speed against" in figure.measure else "the time"
    return f"**{_value(figure)}** {kind}, in {_time(next(iter(figure.seconds.values())))}"


def _value(figure: Figure) -> str:
    return f"{figure.value:.{4 if figure.unit == '%' and figure.value > 10 else 3}g}{figure.unit}"


def _time(seconds: float) -> str:
    scale, unit = next(
        x for x in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * x[0] >= 0.9995 or x[0] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def _plot(results: dict) -> None:
    canvas = Canvas(figsize=(9, 3), layout="constrained")
    for axes, (title, pattern) in zip(canvas.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        for device, suites in results.items():
            points = Headline(title, "", pattern).find(figures_of(suites))
            fills = [100 * point.fill for point in points]
            axes.plot(fills, [point.value for point in points], marker="o", label=device.upper())
            axes.fill_between(fills, *([x.spread[i] for x in points] for i in (0, 1)), alpha=0.2)
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
        axes.set(xlabel="real tokens (%)", ylabel="times as fast as padded", ylim=(0, None))
        axes.set_title(title)
        axes.legend()
    canvas.savefig(DOCS / "performance.png", dpi=80)
