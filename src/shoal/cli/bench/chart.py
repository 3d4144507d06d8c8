"""Draws Shoal's speed against each peer's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from shoal.cli.bench.measuring import Table

_AGAINST_SHOAL = " / shoal"
_TICKS = [2.0**power for power in range(-3, 8)]


def draw(tables: Sequence[Table], path: Path) -> None:
    """A panel for each table that compares times with `MirroredStrategy`'s. The file's suffix chooses the format."""
    panels = {table.title: ratios for table in tables if (ratios := _speedups(table))}
    if not panels:
        return
    widths = [sum(map(len, ratios.values())) + 4 for ratios in panels.values()]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    figure.supylabel("Shoal's speed over the peer's", fontsize=10)
    (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)
    peers = list(dict.fromkeys(peer for ratios in panels.values() for peer in ratios))
    for axes, (title, ratios) in zip(row, panels.items(), strict=True):
        _draw_panel(axes, title.rpartition("per ")[2], ratios, peers)
    legend = {label: bars for axes in row for bars, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(peers), frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoal"}):
        figure.savefig(path)


def _speedups(table: Table) -> dict[str, dict[str, float]]:
    return {
        row.removesuffix(_AGAINST_SHOAL): each for row, each in table.ratios.items() if row.endswith(_AGAINST_SHOAL)
    }


def _draw_panel(axes: Any, title: str, ratios: dict[str, dict[str, float]], peers: list[str]) -> None:
    """Bars start at 1x, so those that point down are the cases that Shoal loses."""
    columns, width = list(next(iter(ratios.values()))), 0.8 / len(ratios)
    for offset, (peer, row) in enumerate(ratios.items()):
        places = [index - 0.4 + (offset + 0.5) * width for index in range(len(columns))]
        axes.bar(places, [row[column] - 1 for column in columns], width, 1, label=peer, color=f"C{peers.index(peer)}")
    axes.set_yscale("log")
    axes.set_yticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_xticks(range(len(columns)), [column.replace(" ", "\n") for column in columns], fontsize=9)
    axes.set_title(title, fontsize=10)
    axes.minorticks_off()
    axes.axhline(1, color="black", linewidth=0.8)
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
