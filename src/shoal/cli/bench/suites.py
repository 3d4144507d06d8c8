"""What is measured. Each suite gives tables whose cells hold one figure for each round."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from shoal.cli.bench.contenders import MULTI_WORKER
from shoal.cli.bench.hosts import can_make_hosts, two_hosts
from shoal.cli.bench.teams import Team, mpi_command, run_peer
from shoal.cli.bench.workloads import STANDARD, WORKLOADS

_CONTENDERS = ("shoal", "tuned DDP", "default DDP", "one process", "floor")
_SIZES = {"4 B": 4, "4 KB": 4 << 10, "256 KB": 256 << 10, "4 MB": 4 << 20, "64 MB": 64 << 20}
_CHECKED_STEPS = 5
_MEMORY_STEPS = 30
_COUNTED_STEPS = 3
_TOLERANCE = 0.02  # Of the distance moved. Adam turns rounding in a gradient near zero into a whole step.


@dataclass(frozen=True)
class Settings:
    """The options of `shoal bench`."""

    suites: list[str]
    workloads: list[str]
    rounds: int
    seconds: float
    tensorflow: Path | None

    @staticmethod
    def checked(
        suites: list[str] | None, workloads: list[str] | None, rounds: int, seconds: float, tensorflow: Path | None
    ) -> "Settings":
        """Raises `ValueError` for a name that is unknown, or a suite that this machine cannot run."""
        possible = [name for name in SUITES if not name.startswith("link") or can_make_hosts()]
        if impossible := set(suites or ()) & set(SUITES) - set(possible):
            raise ValueError(f"--suite {min(impossible)} needs Linux, iproute2, and root or user namespaces.")
        return Settings(
            _chosen("--suite", suites or possible, SUITES),
            _chosen("--workload", workloads or STANDARD, WORKLOADS),
            rounds,
            seconds,
            tensorflow,
        )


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


def steps(settings: Settings) -> Iterator[Table]:
    """The time and memory of a training step."""
    times, memory = Table("ms per step"), Table("MB that training adds, at its peak")
    for workload in settings.workloads:
        with ExitStack() as stack:
            teams = [stack.enter_context(Team(name)) for name in _CONTENDERS]
            idle = [team.memory() for team in teams]
            for team in teams:
                team.ask("load", workload=workload)
            _check_same_weights(teams[:-1], workload)
            for team, baseline in zip(teams[:3], idle, strict=False):
                memory.add(team.name, workload, (_peak_memory(team) - baseline) / 1e6)
            _time_steps(times, teams, workload, settings)
    for peer in _CONTENDERS[1:-1]:
        _add_speedup(times, peer, "shoal")
    memory.add_ratio("shoal", "tuned DDP")
    memory.add_ratio("shoal", "default DDP")
    yield from (times, memory)


def workers(settings: Settings) -> Iterator[Table]:
    """The time of a training step, with two tasks on one host."""
    times = Table("ms per step, two tasks on one host")
    for workload in settings.workloads:
        with _training([Team(name) for name in (MULTI_WORKER, "tuned DDP", "one process")], workload) as teams:
            _time_steps(times, teams, workload, settings)
    for peer in ("tuned DDP", "one process"):
        _add_speedup(times, peer, MULTI_WORKER)
    yield times


def link(settings: Settings, per_host: int) -> Iterator[Table]:
    """The time and traffic of a training step, on two hosts with 1 Gbit/s between them."""
    layout = f"two hosts, {per_host} {'replica' if per_host == 1 else 'replicas'} on each"
    times, traffic = Table(f"ms per step, {layout}"), Table(f"MB on the link per step, {layout}")
    for workload in settings.workloads:
        with two_hosts("1gbit") as hosts:
            rivals = [Team(name, hosts, per_host * len(hosts)) for name in (MULTI_WORKER, "tuned DDP")]
            with _training([*rivals, Team("one process")], workload):
                for team in rivals:
                    before = sum(host.bytes_sent() for host in hosts)
                    team.ask("train", steps=_COUNTED_STEPS)
                    sent = sum(host.bytes_sent() for host in hosts) - before
                    traffic.add(team.name, workload, sent / _COUNTED_STEPS / 1e6)
                _time_steps(times, rivals, workload, settings)
    _add_speedup(times, "tuned DDP", MULTI_WORKER)
    traffic.add_ratio(MULTI_WORKER, "tuned DDP")
    yield from (times, traffic)


def all_reduce(settings: Settings) -> Iterator[Table]:
    """The time of a sum over two replicas."""
    table, mpi = Table("µs per all_reduce"), mpi_command()
    with Team("shoal") as shoal, Team("Gloo") as gloo:
        for label, size in _SIZES.items():
            turns = {
                team.name: partial(_ask_with_count, team, "all_reduce", "calls", size=size) for team in (shoal, gloo)
            }
            if mpi is not None:
                turns["MPICH"] = partial(run_peer, mpi, "mpich_peer.py", size)
            _take_turns(table, label, turns, settings, unit=1e-6)
    for peer in list(table.figures)[1:]:
        table.add_ratio(peer, "shoal")
    yield table


def calls(settings: Settings) -> Iterator[Table]:
    """The cost of `run` itself."""
    empty, referring = Table("µs per empty run"), Table("ms for a model of 167 modules")
    with Team("shoal") as shoal:
        turns = {"shoal": partial(_ask_with_count, shoal, "call", "calls", refers_to_model=False)}
        if settings.tensorflow is not None:
            turns["TensorFlow"] = partial(run_peer, [str(settings.tensorflow)], "tensorflow_peer.py")
        _take_turns(empty, "time", turns, settings, unit=1e-6)
        shoal.ask("load", workload="many modules")
        turns = {
            "its step": partial(_ask_with_count, shoal, "train", "steps"),
            "a run that only refers to it": partial(_ask_with_count, shoal, "call", "calls", refers_to_model=True),
        }
        _take_turns(referring, "time", turns, settings, unit=1e-3)
    if settings.tensorflow is not None:
        empty.add_ratio("TensorFlow", "shoal")
    referring.add_ratio("a run that only refers to it", "its step")
    yield from (empty, referring)


def leaks(settings: Settings) -> Iterator[Table]:
    """Memory over 100,000 calls with fresh lambdas and tensors, and over 50 models that are built and dropped."""
    table = Table("MB in use after each fifth")
    with Team("shoal") as shoal:
        for fifth in range(1, 6):
            table.add("100,000 fresh calls", str(fifth), shoal.ask("fresh_calls", calls=20_000) / 1e6)
        for fifth in range(1, 6):
            table.add("50 fresh models", str(fifth), shoal.ask("fresh_models", models=10) / 1e6)
    yield table


SUITES: dict[str, Callable[[Settings], Iterator[Table]]] = {
    "steps": steps,
    "workers": workers,
    "link": partial(link, per_host=1),
    "link_2x2": partial(link, per_host=2),
    "all_reduce": all_reduce,
    "calls": calls,
    "leaks": leaks,
}


def _chosen(option: str, names: list[str] | None, choices: Mapping[str, object]) -> list[str]:
    for name in names or ():
        if name not in choices:
            raise ValueError(f"{option} {name!r} is unknown. The choices are {', '.join(choices)}.")
    return list(dict.fromkeys(names or choices))


@contextmanager
def _training(teams: list[Team], workload: str) -> Iterator[list[Team]]:
    """Loads a workload on teams that have just been started, and checks them against the last."""
    with ExitStack() as stack:
        for team in teams:
            stack.push(team)
        for team in teams:
            team.answer()
            team.ask("load", workload=workload)
        _check_same_weights(teams, workload)
        yield teams


def _time_steps(table: Table, teams: list[Team], workload: str, settings: Settings) -> None:
    turns = {team.name: partial(_ask_with_count, team, "train", "steps") for team in teams}
    _take_turns(table, workload, turns, settings, unit=1e-3)


def _add_speedup(times: Table, peer: str, shoal: str) -> None:
    ratios = times.add_ratio(peer, shoal)
    ratios["geometric mean"] = statistics.geometric_mean(ratios.values())


def _ask_with_count(team: Team, method: str, count_name: str, count: int, **arguments: object) -> float:
    return float(team.ask(method, **{count_name: count}, **arguments))


def _take_turns(
    table: Table, column: str, turns: Mapping[str, Callable[[int], float]], settings: Settings, unit: float
) -> None:
    """Each of `turns` makes so many calls, and returns the seconds that one took."""
    for turn in turns.values():
        turn(3)
    counts = {name: max(3, math.ceil(settings.seconds / turn(10))) for name, turn in turns.items()}
    for _ in range(settings.rounds):
        for name, turn in turns.items():
            table.add(name, column, turn(counts[name]) / unit)


def _check_same_weights(teams: list[Team], workload: str) -> None:
    """Raises unless every contender's training reaches the weights of the last one's."""
    start = torch.tensor(teams[-1].ask("weights"))
    for team in teams:
        team.ask("train", steps=_CHECKED_STEPS)
    *others, reference = (torch.tensor(team.ask("weights")) for team in teams)
    for team, weights in zip(teams, others, strict=False):
        if not (error := (weights - reference).norm() / (reference - start).norm()) < _TOLERANCE:
            raise RuntimeError(f"On {workload}, {team.name} ends {error:.1%} away from plain PyTorch's weights.")


def _peak_memory(team: Team) -> int:
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(team.ask, "train", steps=_MEMORY_STEPS)
        peak = team.memory()
        while wait([training], timeout=0.01).not_done:
            peak = max(peak, team.memory())
        training.result()
    return peak
