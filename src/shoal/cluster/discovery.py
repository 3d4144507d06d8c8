"""Finding out which cluster this process is in."""

import logging
import os
from collections.abc import Sequence

from shoal.cluster.environment import text
from shoal.cluster.resolvers import (
    ClusterResolver,
    SageMakerClusterResolver,
    SimpleClusterResolver,
    TFConfigClusterResolver,
    VertexClusterResolver,
)
from shoal.cluster.resolvers_by_rank import (
    MPICH,
    OPEN_MPI,
    MPIClusterResolver,
    SlurmClusterResolver,
    TorchrunClusterResolver,
)
from shoal.cluster.spec import ClusterSpec, reading
from shoal.cluster.task import TRAINING_JOBS, Task
from shoal.cluster.tf_config import write_tf_config

_log = logging.getLogger("shoal")


def find_resolver() -> ClusterResolver:
    """The resolver for whatever started this process, or one of a single local task.

    A launcher's processes inherit the variables of the platform around it, so the innermost launcher comes first.
    """
    if text("TORCHELASTIC_RUN_ID") and text("RANK"):
        return TorchrunClusterResolver()
    if _is_described(resolver := TFConfigClusterResolver()):
        return resolver
    if text("RANK") and text("WORLD_SIZE"):
        return TorchrunClusterResolver()
    under_srun = text("SLURM_STEP_NUM_TASKS")
    # srun can set MPICH's rank too, but only mpiexec sets the local size.
    if text(OPEN_MPI.rank) or (text(MPICH.rank) and (text(MPICH.local_size) or not under_srun)):
        return MPIClusterResolver()
    if under_srun:
        return SlurmClusterResolver()
    if _is_described(vertex := VertexClusterResolver()):
        return vertex
    if text("SM_HOSTS"):
        return SageMakerClusterResolver()
    if text("SLURM_NTASKS") not in ("", "1"):
        _log.warning("This Slurm job has several tasks, but srun did not start this process, so it works alone.")
    return SimpleClusterResolver({})


def configure_cluster(worker_hosts: str | Sequence[str] | None = None, task_index: int = -1) -> int:
    """Describes a cluster of workers in TF_CONFIG, unless that has one already. Returns the number of workers.

    Args:
        worker_hosts: Every worker's `host:port`, with commas between them. Without it nothing is written, and the
            workers are those of whatever launched this process.
        task_index: Which of the hosts this process is. One host needs none.
    """
    if worker_hosts and not _is_described(TFConfigClusterResolver()):
        with reading("worker_hosts"):
            cluster = ClusterSpec({"worker": worker_hosts})
        count = cluster.num_tasks("worker")
        if count > 1 and str(task_index).strip() not in map(str, range(count)):
            raise ValueError(
                f"task_index is {task_index!r}, and must say which of the {count} worker_hosts this process is. "
                f"Give a number from 0 to {count - 1}."
            )
        if count:
            os.environ["TF_CONFIG"] = write_tf_config(Task(cluster, "worker", task_index if count > 1 else 0))
    cluster = find_resolver().cluster_spec()
    if cluster and not any(map(cluster.num_tasks, TRAINING_JOBS)):
        raise ValueError(f"The cluster has only the jobs {cluster.jobs}, so nothing would train. Add a 'worker' job.")
    return sum(map(cluster.num_tasks, TRAINING_JOBS)) or 1


def _is_described(resolver: ClusterResolver) -> bool:
    return bool(resolver.cluster_spec()) or resolver.task_type is not None
