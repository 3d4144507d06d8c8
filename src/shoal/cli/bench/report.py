"""Shows the results as tables, and writes them as JSON."""

import dataclasses
import importlib.util
import json
import platform
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

import rich.table
import torch
from rich.console import Console

from shoal.cli.bench.catalogue import SUITES
from shoal.cli.bench.measuring import Settings, Table
from shoal.runtime.waiting import usable_cores


def run_and_report(settings: Settings, json_path: Path | None, chart_path: Path | None) -> None:
    """Runs the suites, and reports each as it ends."""
    console = Console(width=None if sys.stdout.isatty() else 200)  # A log has room for whole rows.
    machine = {"platform": platform.platform(), "cores": usable_cores(), "torch": str(torch.__version__)}
    console.print(f"{machine['cores']} cores. Medians of {settings.rounds} rounds, ± half their range.")
    tables = []
    for name in settings.suites:
        for table in SUITES[name].run(settings):
            console.print(_render(table))
            tables.append(table)
            if json_path is not None:
                results = {"machine": machine, "tables": list(map(dataclasses.asdict, tables))}
                json_path.write_text(json.dumps(results, indent=1) + "\n")
    if chart_path is not None:
        from shoal.cli.bench import chart  # Matplotlib is an extra.

        chart.draw(tables, chart_path)


def check_outputs(json_path: Path | None, chart_path: Path | None) -> None:
    """Raises now for what would fail only after the measurement."""
    for option, path in (("--json", json_path), ("--chart", chart_path)):
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{option} names a file in {str(path.parent)!r}, which is not a folder. Create it first.")
    if chart_path is not None and chart_path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"--chart {str(chart_path)!r} must end in .svg, .png or .pdf.")
    if chart_path is not None and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart needs Matplotlib: pip install matplotlib.")


def _render(table: Table) -> rich.table.Table:
    rows: list[Mapping[str, object]] = [*table.figures.values(), *table.ratios.values()]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    rendered = rich.table.Table(table.title, *(rich.table.Column(column, justify="right") for column in columns))
    for name, cells in table.figures.items():
        rendered.add_row(name, *(_summary(cells[column]) if column in cells else "" for column in columns))
    rendered.add_section()
    for name, ratios in table.ratios.items():
        rendered.add_row(name, *(f"{_number(ratios[column])}x" if column in ratios else "" for column in columns))
    return rendered


def _summary(figures: list[float]) -> str:
    median = statistics.median(figures)
    return _number(median) + (f" ±{(max(figures) - min(figures)) / 2 / median:.0%}" if len(figures) > 1 else "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
