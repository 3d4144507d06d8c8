"""The suites for `MirroredStrategy`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial

from shoal.cli.bench.frameworks import installed_frameworks
from shoal.cli.bench.measuring import (
    Settings,
    Table,
    add_speedup,
    ask_with_count,
    check_same_weights,
    take_turns,
    time_steps,
)
from shoal.cli.bench.teams import Team, mpi_command, run_peer

_SIZES = {"4 B": 4, "4 KB": 4 << 10, "256 KB": 256 << 10, "4 MB": 4 << 20, "64 MB": 64 << 20}
_MEMORY_STEPS = 30


def steps(settings: Settings) -> Iterator[Table]:
    """The time and memory of a training step, beside every peer that is at hand."""
    pythons = {name: path for name, path in (("TensorFlow", settings.tensorflow), ("JAX", settings.jax)) if path}
    names = ["shoal", "tuned DDP", "default DDP", *installed_frameworks(), *pythons, "one process", "floor"]
    times, memory = Table("ms per step"), Table("MB that training adds, at its peak")
    for workload in settings.workloads:
        with ExitStack() as stack:
            teams = [stack.push(Team(name, python=pythons.get(name))) for name in names]
            for team in teams:
                team.answer()
            idle = [team.memory() for team in teams]
            for team in teams:
                team.load(workload)
            check_same_weights(teams[:-1], workload)
            for team, baseline in zip(teams[:3], idle, strict=False):
                memory.add(team.name, workload, (_peak_memory(team) - baseline) / 1e6)
            time_steps(times, teams, workload, settings)
    for peer in names[1:-1]:
        add_speedup(times, peer, "shoal")
    memory.add_ratio("shoal", "tuned DDP")
    memory.add_ratio("shoal", "default DDP")
    yield from (times, memory)


def all_reduce(settings: Settings) -> Iterator[Table]:
    """The time of a sum over two replicas."""
    table, mpi = Table("µs per all_reduce"), mpi_command()
    with Team("shoal") as shoal, Team("Gloo") as gloo:
        for label, size in _SIZES.items():
            turns = {
                team.name: partial(ask_with_count, team, "all_reduce", "calls", size=size) for team in (shoal, gloo)
            }
            if mpi is not None:
                turns["MPICH"] = partial(run_peer, mpi, "mpich_peer.py", size)
            take_turns(table, label, turns, settings, unit=1e-6)
    for peer in list(table.figures)[1:]:
        table.add_ratio(peer, "shoal")
    yield table


def calls(settings: Settings) -> Iterator[Table]:
    """The cost of `run` itself."""
    empty, referring = Table("µs per empty run"), Table("ms for a model of 167 modules")
    with Team("shoal") as shoal:
        turns = {"shoal": partial(ask_with_count, shoal, "call", "calls", refers_to_model=False)}
        if settings.tensorflow is not None:
            turns["TensorFlow"] = partial(run_peer, [str(settings.tensorflow)], "tensorflow_peer.py")
        take_turns(empty, "time", turns, settings, unit=1e-6)
        shoal.load("many modules")
        turns = {
            "its step": partial(ask_with_count, shoal, "train", "steps"),
            "a run that only refers to it": partial(ask_with_count, shoal, "call", "calls", refers_to_model=True),
        }
        take_turns(referring, "time", turns, settings, unit=1e-3)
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


def _peak_memory(team: Team) -> int:
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(team.ask, "train", steps=_MEMORY_STEPS)
        peak = team.memory()
        while wait([training], timeout=0.01).not_done:
            peak = max(peak, team.memory())
        training.result()
    return peak
