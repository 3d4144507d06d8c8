"""The suites for `MultiWorkerMirroredStrategy`."""

from collections.abc import Iterator

from shoal.cli.bench.contenders import MULTI_WORKER
from shoal.cli.bench.hosts import two_hosts
from shoal.cli.bench.measuring import (
    Settings,
    Table,
    add_speedup,
    compare_steps,
    time_steps,
    training,
)
from shoal.cli.bench.teams import Team

_COUNTED_STEPS = 3


def workers(settings: Settings) -> Iterator[Table]:
    """The time of a training step, with two tasks on one host."""
    yield compare_steps("ms per step, two tasks on one host", MULTI_WORKER, "tuned DDP", settings.workloads, settings)


def link(settings: Settings, per_host: int) -> Iterator[Table]:
    """The time and traffic of a training step, on two hosts with 1 Gbit/s between them."""
    layout = f"two hosts, {per_host} {'replica' if per_host == 1 else 'replicas'} on each"
    times, traffic = Table(f"ms per step, {layout}"), Table(f"MB on the link per step, {layout}")
    for workload in settings.workloads:
        with two_hosts("1gbit") as hosts:
            rivals = [Team(name, hosts, per_host * len(hosts)) for name in (MULTI_WORKER, "tuned DDP")]
            with training([*rivals, Team("one process")], workload):
                for team in rivals:
                    before = sum(host.bytes_sent() for host in hosts)
                    team.ask("train", steps=_COUNTED_STEPS)
                    sent = sum(host.bytes_sent() for host in hosts) - before
                    traffic.add(team.name, workload, sent / _COUNTED_STEPS / 1e6)
                time_steps(times, rivals, workload, settings)
    add_speedup(times, "tuned DDP", MULTI_WORKER)
    traffic.add_ratio(MULTI_WORKER, "tuned DDP")
    yield from (times, traffic)
