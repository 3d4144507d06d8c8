"""The suites for `MultiWorkerMirroredStrategy`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shoal.cli.bench.contenders import MULTI_WORKER
from shoal.cli.bench.hosts import two_hosts
from shoal.cli.bench.measuring import Settings, Table, add_speedup, check_same_weights, time_steps
from shoal.cli.bench.teams import Team

_COUNTED_STEPS = 3


def workers(settings: Settings) -> Iterator[Table]:
    """The time of a training step, with two tasks on one host."""
    times = Table("ms per step, two tasks on one host")
    for workload in settings.workloads:
        with _training([Team(name) for name in (MULTI_WORKER, "tuned DDP", "one process")], workload) as teams:
            time_steps(times, teams, workload, settings)
    for peer in ("tuned DDP", "one process"):
        add_speedup(times, peer, MULTI_WORKER)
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
                time_steps(times, rivals, workload, settings)
    add_speedup(times, "tuned DDP", MULTI_WORKER)
    traffic.add_ratio(MULTI_WORKER, "tuned DDP")
    yield from (times, traffic)


@contextmanager
def _training(teams: list[Team], workload: str) -> Iterator[list[Team]]:
    """Loads a workload on teams that have just been started, and checks them against the last."""
    with ExitStack() as stack:
        for team in teams:
            stack.push(team)
        for team in teams:
            team.answer()
            team.ask("load", workload=workload)
        check_same_weights(teams, workload)
        yield teams
