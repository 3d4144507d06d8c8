"""What `shoal launch` is asked to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from shoal.cluster.spec import Address, ClusterSpec, check_size
from shoal.cluster.task import TRAINING_JOBS, Task


@final
@dataclass(frozen=True)
class Job:
    """Every task runs Python with the same `arguments`."""

    arguments: Sequence[str]
    workers: int
    ps: int = 0
    chief: bool = False
    evaluator: bool = False
    max_restarts: int = 0

    def __post_init__(self) -> None:
        check_size(self.size)
        if not self.workers and not self.chief:
            raise ValueError("With --workers 0 and no --chief, nothing would train. Ask for one of them.")

    @property
    def size(self) -> int:
        return self.chief + self.workers + self.ps + self.evaluator

    def tasks(self, addresses: Sequence[Address]) -> list[Task]:
        """A task at each address, in order."""
        counts = {"chief": int(self.chief), "worker": self.workers, "ps": self.ps, "evaluator": int(self.evaluator)}
        unused = iter(addresses)
        cluster = ClusterSpec({job: [next(unused) for _ in range(count)] for job, count in counts.items()})
        return [Task(cluster, job, index) for job, count in counts.items() for index in range(count)]

    def drives(self, task: Task) -> bool:
        """Whether training lasts as long as this task does. With parameter servers, only the chief counts."""
        return task.type in TRAINING_JOBS and (task.is_chief or not self.ps)

    def can_spare(self, task: Task) -> bool:
        """Whether the others can go on without it. A server cannot be spared: its variables die with it."""
        return task.type != "ps" and not self.drives(task)
