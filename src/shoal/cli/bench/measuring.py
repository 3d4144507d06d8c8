"""What every suite uses. A suite gives tables whose cells hold one figure for each round."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from shoal.cli.bench.teams import Team

_CHECKED_STEPS = 5
_TOLERANCE = 0.02  # Of the distance moved. Adam turns rounding in a gradient near zero into a whole step.


@dataclass(frozen=True)
class Settings:
    """The options of `shoal bench`."""

    suites: list[str]
    workloads: list[str]
    rounds: int
    seconds: float
    tensorflow: Path | None
    jax: Path | None


@dataclass
class Table:
    """Figures by row and column."""

    title: str
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    ratios: dict[str, dict[str, float]] = field(default_factory=dict)
    """Further rows, computed from the medians."""

    def add(self, row: str, column: str, figure: float) -> None:
        """Records one round's figure."""
        self.figures.setdefault(row, {}).setdefault(column, []).append(figure)

    def add_ratio(self, top: str, bottom: str) -> dict[str, float]:
        """Adds a row of the medians of one row over those of another."""
        ratios = self.ratios[f"{top} / {bottom}"] = {
            column: statistics.median(figures) / statistics.median(self.figures[bottom][column])
            for column, figures in self.figures[top].items()
        }
        return ratios


def take_turns(
    table: Table, column: str, turns: Mapping[str, Callable[[int], float]], settings: Settings, unit: float
) -> None:
    """Each of `turns` makes so many calls, and returns the seconds that one took."""
    for turn in turns.values():
        turn(3)
    counts = {name: max(3, math.ceil(settings.seconds / turn(10))) for name, turn in turns.items()}
    for _ in range(settings.rounds):
        for name, turn in turns.items():
            table.add(name, column, turn(counts[name]) / unit)


def ask_with_count(team: Team, method: str, count_name: str, count: int, **arguments: object) -> float:
    return float(team.ask(method, **{count_name: count}, **arguments))


def time_steps(table: Table, teams: list[Team], workload: str, settings: Settings) -> None:
    turns = {team.name: partial(ask_with_count, team, "train", "steps") for team in teams}
    take_turns(table, workload, turns, settings, unit=1e-3)


def add_speedup(times: Table, peer: str, shoal: str) -> None:
    ratios = times.add_ratio(peer, shoal)
    ratios["geometric mean"] = statistics.geometric_mean(ratios.values())


def check_same_weights(teams: list[Team], workload: str) -> None:
    """Raises unless every contender's training reaches the weights of the last one's."""
    start = torch.tensor(teams[-1].ask("weights"))
    for team in teams:
        team.ask("train", steps=_CHECKED_STEPS)
    *others, reference = (torch.tensor(team.ask("weights")) for team in teams)
    for team, weights in zip(teams, others, strict=False):
        if not (error := (weights - reference).norm() / (reference - start).norm()) < _TOLERANCE:
            raise RuntimeError(f"On {workload}, {team.name} ends {error:.1%} away from plain PyTorch's weights.")


@contextmanager
def training(teams: list[Team], workload: str) -> Iterator[list[Team]]:
    """Loads a workload on teams that have just been started, and checks them against the last."""
    with ExitStack() as stack:
        for team in teams:
            stack.push(team)
        for team in teams:
            team.answer()
            team.load(workload)
        check_same_weights(teams, workload)
        yield teams


def compare_steps(title: str, shoal: str, peer: str, workloads: list[str], settings: Settings) -> Table:
    """The time of a training step for two contenders, and for one plain process."""
    times = Table(title)
    for workload in workloads:
        with training([Team(name) for name in (shoal, peer, "one process")], workload) as teams:
            time_steps(times, teams, workload, settings)
    for other in (peer, "one process"):
        add_speedup(times, other, shoal)
    return times
