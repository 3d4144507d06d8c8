"""Clusters on this machine."""

from collections.abc import Mapping, Sequence

from shoal.cluster.ports import free_addresses
from shoal.cluster.spec import ClusterSpec
from shoal.cluster.task import Task
from shoal.cluster.tf_config import write_tf_config

Layout = ClusterSpec | Mapping[str, int | Sequence[str]]
"""For each job, its number of tasks or their addresses."""


def local_cluster(layout: Layout) -> ClusterSpec:
    """Gives a free loopback port to each task that has no address."""
    if isinstance(layout, Mapping):
        layout = ClusterSpec({job: free_addresses(n) if isinstance(n, int) else n for job, n in layout.items()})
    if not (isinstance(layout, ClusterSpec) and layout):
        raise ValueError(f"cluster={layout!r} has no job with tasks. Write, for example, {{'worker': 2}}.")
    return layout


def tasks_of(cluster: ClusterSpec) -> list[Task]:
    """Every task, starting with the chief."""
    return [Task(cluster, job, index) for job in cluster.jobs for index in cluster.task_indices(job)]


def environment_of(task: Task) -> dict[str, str]:
    """The variables that tell a task its place."""
    return {"TF_CONFIG": write_tf_config(task)}
