"""One task's place in its cluster, and where the trainers find each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import final

from shoal.cluster.spec import Address, ClusterSpec, job_name, reading, whole_number

TRAINING_JOBS = ("chief", "worker")


@final
@dataclass(frozen=True)
class AgentStore:
    """torchrun's agent holds `address`. The first trainer binds a free port, and publishes it there under `key`."""

    address: Address
    key: str

    def __str__(self) -> str:
        return f"a free port, published through torchrun's agent at {self.address}"


@final
@dataclass(frozen=True)
class PortFile:
    """Every task is on this host. The first trainer binds a free loopback port, and writes it to `path`."""

    path: Path

    def __str__(self) -> str:
        return f"a free port on this host, published in {self.path}"


MeetingPoint = Address | AgentStore | PortFile
"""Where the first trainer listens for the others. It binds a plain address as it stands."""


@final
@dataclass(frozen=True)
class Task:
    """What a process knows about its job.

    Attributes:
        cluster: Empty in a local run. It need not list an evaluator.
        type: This task's job. None in a local run, and in a client that stands outside its cluster.
        index: This task's index in its job.
        meeting_point: By default the first trainer's address. None if there is no such address.
        sees_whole_cluster: False if the platform has told this task of only some of the others.
        spans_hosts: True if a launcher that gives no addresses may have put some tasks on other hosts.
    """

    cluster: ClusterSpec
    type: str | None = None
    index: int = 0
    meeting_point: MeetingPoint | None = None
    sees_whole_cluster: bool = True
    spans_hosts: bool = False

    def __post_init__(self) -> None:
        with reading("task.index"):
            object.__setattr__(self, "index", whole_number(self.index))
        if self.type is not None:
            with reading("task.type"):
                object.__setattr__(self, "type", job := job_name(self.type))
            if job in self.cluster.jobs or job != "evaluator":
                with reading("task.index" if job in self.cluster.jobs else "task.type"):
                    self.cluster.address(job, self.index)
        if self.meeting_point is None:
            first = next((job for job in TRAINING_JOBS if job in self.cluster.jobs), None)
            if first and not self.cluster.is_sparse(first):
                object.__setattr__(self, "meeting_point", self.cluster.address(first, 0))

    @property
    def name(self) -> str:
        """Such as `worker 1`."""
        return "client" if self.type is None else f"{self.type} {self.index}"

    @property
    def address(self) -> Address | None:
        """This task's own address, where the description gives one."""
        if self.type is None or self.type not in self.cluster.jobs:
            return None
        return self.cluster.address(self.type, self.index)

    @property
    def is_chief(self) -> bool:
        """True of the first trainer, and of a task that works by itself: an evaluator, or one with no job."""
        return self.type in (None, "evaluator") or self.id_in_cluster == 0

    @property
    def num_workers(self) -> int:
        """The number of trainers, the chief included. An evaluator has none."""
        if self.type == "evaluator":
            return 0
        return sum(map(self.cluster.num_tasks, TRAINING_JOBS)) if self.cluster else 1

    @property
    def num_ps(self) -> int:
        return 0 if self.type == "evaluator" else self.cluster.num_tasks("ps")

    @property
    def id_in_cluster(self) -> int | None:
        """This task's rank among the trainers, or among the evaluators."""
        if self.type in (None, "ps"):
            return None
        return self.index + (self.cluster.num_tasks("chief") if self.type == "worker" else 0)

    @property
    def global_id(self) -> int | None:
        """This task's number among the trainers and then the servers. An evaluator has none."""
        if self.type == "evaluator":
            return None
        return self.num_workers + self.index if self.type == "ps" else self.id_in_cluster or 0

    @property
    def trainers(self) -> tuple[str, ...]:
        """The names of the chief and the workers, by rank. It is an error to ask a task that cannot know them all."""
        if not self.sees_whole_cluster or self.cluster.is_sparse("worker"):
            raise ValueError(
                f"{self.name} knows only a part of its cluster, {self.cluster.as_dict()}, and training in step needs "
                "every worker. List them all, with no gaps; in Kubeflow, turn enableDynamicWorker off."
            )
        if not self.cluster:
            return (self.name,)
        return tuple(f"{job} {index}" for job in TRAINING_JOBS for index in self.cluster.task_indices(job))
