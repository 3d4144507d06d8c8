"""Resolvers for launchers that give each process a rank and a size, and no addresses. Every task is a worker."""

import zlib
from typing import NamedTuple, final

import psutil

from shoal.cluster import environment
from shoal.cluster.host_lists import first_host_and_count
from shoal.cluster.ports import port_file
from shoal.cluster.resolvers import FixedResolver
from shoal.cluster.spec import ClusterSpec, check_size, reading
from shoal.cluster.task import AgentStore, MeetingPoint, Task

_SLURM_PORTS = range(20_000, 32_000)  # Below those that Linux hands to outgoing connections.


@final
class TorchrunClusterResolver(FixedResolver):
    """Reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torchrun and Kubeflow's PyTorchJob set."""

    def __init__(self) -> None:
        rank, size = _rank_and_size("RANK", "WORLD_SIZE")
        spans_hosts = environment.text("LOCAL_WORLD_SIZE") != str(size)
        meeting_point: MeetingPoint | None = None
        if environment.text("TORCHELASTIC_USE_AGENT_STORE").lower() in ("true", "1"):
            # The store outlives a restart. Agents on several hosts count restarts differently, so there the key stays,
            # and a task that finds a stale port under it reads it again.
            attempt = "any" if spans_hosts else environment.text("TORCHELASTIC_RESTART_COUNT") or "0"
            meeting_point = AgentStore(environment.master_address(), f"shoal/{attempt}")
        elif size > 1:
            meeting_point = environment.master_address()
        super().__init__(_worker(rank, size, meeting_point, spans_hosts=spans_hosts))


@final
class SlurmClusterResolver(FixedResolver):
    """Reads what `srun` sets. Tasks meet on the step's first node, at MASTER_PORT or at a port that the step picks."""

    def __init__(self) -> None:
        rank, size = _rank_and_size("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        nodes = environment.required("SLURM_STEP_NODELIST")
        with reading("SLURM_STEP_NODELIST"):
            first, count = first_host_and_count(nodes)
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT")
        step = zlib.crc32(ascii([environment.text(name) for name in names]).encode())
        if count == 1 and not environment.text("MASTER_PORT"):
            meeting_point: MeetingPoint = port_file(f"slurm-{step:08x}")
        else:
            meeting_point = environment.master_address(first, _SLURM_PORTS[step % len(_SLURM_PORTS)])
        super().__init__(_worker(rank, size, meeting_point, spans_hosts=count > 1))


class _MPIVariables(NamedTuple):
    rank: str
    size: str
    local_size: str


OPEN_MPI = _MPIVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
MPICH = _MPIVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")


@final
class MPIClusterResolver(FixedResolver):
    """Reads what the `mpiexec` of Open MPI, MPICH or Intel MPI sets. Several hosts need MASTER_ADDR and MASTER_PORT."""

    def __init__(self) -> None:
        names = OPEN_MPI if environment.text(OPEN_MPI.rank) else MPICH
        rank, size = _rank_and_size(names.rank, names.size)
        spans_hosts = size > 1 and environment.text(names.local_size) != str(size)
        if environment.text("MASTER_ADDR") and environment.text("MASTER_PORT"):
            meeting_point: MeetingPoint = environment.master_address()
        elif not spans_hosts:
            launcher = _nearest_ancestor_without(names.rank)
            meeting_point = port_file(f"mpi-{launcher}")
        else:
            raise ValueError(
                f"The {size} tasks of this MPI job are not all on this host, and MPI does not say where rank 0 is. "
                "Set MASTER_ADDR to its host and MASTER_PORT to a free port, for every task."
            )
        super().__init__(_worker(rank, size, meeting_point, spans_hosts=spans_hosts))


def _rank_and_size(rank_variable: str, size_variable: str) -> tuple[int, int]:
    rank, size = environment.number(rank_variable), environment.number(size_variable)
    with reading(size_variable):
        check_size(size)
    if rank >= size:
        raise ValueError(f"{rank_variable} is {rank}, and must be less than {size_variable}, which is {size}.")
    return rank, size


def _worker(rank: int, size: int, meeting_point: MeetingPoint | None, *, spans_hosts: bool) -> Task:
    return Task(ClusterSpec({"worker": [None] * size}), "worker", rank, meeting_point, spans_hosts=spans_hosts)


def _nearest_ancestor_without(variable: str) -> str:
    """Names the process that started all the ranks, past any wrapper script. MPICH gives a job no id of its own."""
    for ancestor in psutil.Process().parents():
        try:
            if variable in ancestor.environ():
                continue
        except psutil.AccessDenied:
            pass  # Another user's process is the scheduler's daemon.
        return str(ancestor.pid)
    raise ValueError("The process that started this MPI job is out of sight. Set MASTER_ADDR and MASTER_PORT.")
