"""The JSON, the tables and the plot of `docs/performance.md`."""

import itertools
import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure as Canvas

from benchmarks.harness import Figure
from benchmarks.headlines import CURVES, PARTS, TABLES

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
    saved = f" (tokens saved: {_saved(figure)})" if figure.tokens_saved else ""
    value = f"{_value(figure)}{saved}{''.join(goals)}{missed}"
    return f"{figure.full_work}: {figure.measure}: {value}"


def update(device: str, part: str, record: dict) -> None:
    """Replace one part's figures on one device, and keep the rest."""
    results = stored()
    results[device] = dict(sorted((results.get(device, {}) | {part: record}).items()))
    write(results)


def write(results: dict) -> None:
    text = json.dumps(results, indent=1, default=float)
    (DOCS / "performance.json").write_text(text + "\n", "utf-8")
    page = DOCS / "performance.md"
    prose = page.read_text("utf-8").partition(MARKER)[0]
    page.write_text(f"{prose}{MARKER}\n\n{tables(results)}", "utf-8")
    _plot(results)


def stored() -> dict:
    return json.loads((DOCS / "performance.json").read_text("utf-8"))


def tables(results: dict) -> str:
    """The headline figures of each device, beside the tokens that they save."""
    lines = []
    for device, parts in results.items():
        by_machine: dict[str, list[str]] = {}
        for name in sorted(PARTS & parts.keys()):
            by_machine.setdefault(parts[name]["machine"], []).append(f"`{name}`")
        lines += [f"- {device.upper()}, {x}: {', '.join(names)}" for x, names in by_machine.items()]
    for title, headlines in TABLES.items():
        columns = [["Work", *(x.work for x in headlines)]]
        columns.append(["Compared with", *(x.against for x in headlines)])
        for device, parts in results.items():
            figures = [_only(x.find(parts)) for x in headlines]
            columns.append([device.upper(), *map(_cell, figures)])
            if any(saved := list(map(_saved, figures))):
                columns.append(["Tokens saved", *saved])
        head, *body = zip(*columns, strict=True)
        rows = [head, ["---"] * len(head), *body]
        lines += ["", f"### {title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def _only(found: list[Figure]) -> Figure | None:
    (figure,) = found or [None]
    return figure


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return "not measured"
    if figure.seconds is None:
        return f"**{_value(figure)}**"
    kind = "as fast" if "speed against" in figure.measure else "the time"
    return f"**{_value(figure)}** {kind}, in {_time(next(iter(figure.seconds.values())))}"


def _saved(figure: Figure | None) -> str:
    if figure is None or figure.tokens_saved is None:
        return ""
    pairs = f", and {figure.pairs_saved:.3g}x in pairs" if figure.pairs_saved else ""
    return f"{figure.tokens_saved:.3g}x{pairs}"


def _value(figure: Figure) -> str:
    return f"{figure.value:.{4 if figure.unit == '%' and figure.value > 10 else 3}g}{figure.unit}"


def _time(seconds: float) -> str:
    scale, unit = next(
        x for x in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * x[0] >= 0.9995 or x[0] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def _plot(results: dict) -> None:
    canvas = Canvas(figsize=(10, 3.5), layout="constrained")
    for axes, (title, curves) in zip(canvas.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        ratios = {}
        for (device, parts), curve in itertools.product(results.items(), curves):
            if not (points := curve.find(parts)):
                continue
            fills = [100 * point.fill for point in points]
            label = f"{device.upper()}, against {curve.against}"
            axes.plot(fills, [point.value for point in points], marker="o", label=label)
            axes.fill_between(fills, *([x.spread[i] for x in points] for i in (0, 1)), alpha=0.2)
            ratios.setdefault(("tokens", "--"), [point.tokens_saved for point in points])
            if points[0].pairs_saved:
                ratios.setdefault(("pairs", ":"), [point.pairs_saved for point in points])
        for (name, style), values in ratios.items():
            axes.plot(fills, values, style, color="black", label=f"the ratio of {name} saved")
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(title=title, xlabel="real tokens (%)", ylabel="times as fast", ylim=(0, None))
        if ratios:
            axes.legend()
    canvas.savefig(DOCS / "performance.png", dpi=80)
