"""The jobs of a cluster, and the address of each of their tasks."""

import ipaddress
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, final

MAX_TASKS = 100_000
JOBS = ("chief", "worker", "ps", "evaluator")

_OTHER_NAMES = {"master": "chief"} | {f"workerpool{pool}": job for pool, job in enumerate(JOBS)}
_HOST_NAME = re.compile(r"\w[\w.-]{0,253}", re.ASCII)
_SCHEME = re.compile(r"^(?:grpc|tcp)://", re.IGNORECASE)

_short = reprlib.Repr()
_short.maxstring = 100
quote = _short.repr
"""Shows a bad value in a message, however long it is."""


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Names the field at fault in any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def whole_number(value: object) -> int:
    """An index or a count, which people also write as a string."""
    if not re.fullmatch(r"[0-9]{1,18}(\.0)?", text := str(value).strip()):
        raise ValueError(f"{quote(value)} is not a whole number. Write 0, 1, 2 and so on.")
    return int(text.removesuffix(".0"))


def job_name(name: object) -> str:
    """Shoal's name for a job, given in any letter case or as another platform calls it."""
    key = str(name).strip().lower()
    if (job := _OTHER_NAMES.get(key, key)) not in JOBS:
        raise ValueError(f"{quote(name)} is not a job. The jobs are {', '.join(map(repr, JOBS))}.")
    return job


def check_size(tasks: int) -> None:
    if tasks > MAX_TASKS:
        raise ValueError(f"{tasks:,} tasks are more than the limit of {MAX_TASKS:,}.")


class Address(NamedTuple):
    """Where a task listens. An IPv6 host has no brackets here."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, address: object) -> "Address":
        """Reads `node1:2222`, `10.0.0.1:2222` or `[::1]:2222`."""
        host, _, port = (part.strip() for part in _SCHEME.sub("", str(address).strip()).rpartition(":"))
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
        if not (_HOST_NAME.fullmatch(host) or _is_ipv6(host)) or not re.fullmatch("[0-9]{1,9}", port):
            raise ValueError(
                f"{quote(address)} is not an address. Write a host and a port, such as 'node1:2222' or '[::1]:2222'."
            )
        if not 0 < int(port) < 2**16:
            raise ValueError(f"{quote(address)} has no valid port. Choose one from 1 to 65535.")
        return cls(host, int(port))


def _is_ipv6(host: str) -> bool:
    try:
        scope = ipaddress.IPv6Address(host).scope_id
    except ValueError:
        return False
    return scope is None or _HOST_NAME.fullmatch(scope) is not None


@final
class ClusterSpec:
    """A cluster: for each job, a list of addresses, or a mapping from task index to address.

    An address is None where a launcher says that a task exists but not where. A job with no tasks is left out.

        ClusterSpec({"chief": ["a:2222"], "worker": ["b:2222", "c:2222"], "ps": {3: "d:2222"}})
    """

    def __init__(self, cluster: "ClusterSpec | Mapping[str, Any]") -> None:
        if isinstance(cluster, ClusterSpec):
            cluster = cluster.as_dict()
        if not isinstance(cluster, Mapping):
            raise ValueError(f"cluster: {quote(cluster)} does not map jobs to addresses, as {{'worker': [...]}} does.")
        listed = {name: _entries(name, tasks) for name, tasks in cluster.items()}
        with reading("cluster"):
            check_size(sum(map(len, listed.values())))
            jobs = [(job_name(name), name) for name in listed if listed[name]]
        self._jobs: dict[str, dict[int, Address | None]] = {}
        for job, name in sorted(jobs, key=lambda pair: JOBS.index(pair[0])):
            if job in self._jobs:
                raise ValueError(f"cluster.{name}: the job {job!r} is given twice, under two names. Keep one.")
            self._jobs[job] = _read_job(name, listed[name])
        if list(self._jobs.get("chief", [0])) != [0]:
            raise ValueError("cluster.chief: there can be one chief, of index 0. List the other tasks as 'worker'.")
        self._check_addresses_differ()

    @property
    def jobs(self) -> list[str]:
        return list(self._jobs)

    def num_tasks(self, job: str) -> int:
        """How many tasks the job has, which is 0 for a job that this cluster lacks."""
        return len(self._tasks(job))

    def task_indices(self, job: str) -> list[int]:
        return list(self._tasks(job))

    def address(self, job: str, index: int) -> Address | None:
        """Where a task listens, if that is known."""
        tasks = self._tasks(job)
        if not tasks:
            raise ValueError(f"The cluster has no job {job!r}. Its jobs are {self.jobs}.")
        if index not in tasks:
            raise ValueError(f"The job {job!r} has no task {index!r}. Its indices are {quote(list(tasks))}.")
        return tasks[index]

    def task_address(self, job: str, index: int) -> str:
        """A task's address as `host:port`. It is an error if that is unknown."""
        if (address := self.address(job, index)) is None:
            raise ValueError(f"The address of {job} {index} is unknown. List the cluster's addresses in TF_CONFIG.")
        return str(address)

    def job_tasks(self, job: str) -> list[str | None]:
        """The job's addresses by index, with None for those that are missing or unknown."""
        tasks = self._tasks(job)
        return [_text(tasks.get(index)) for index in range(max(tasks, default=-1) + 1)]

    def is_sparse(self, job: str) -> bool:
        """Whether the job's indices have gaps."""
        return max(self._tasks(job), default=-1) >= self.num_tasks(job)

    def as_dict(self) -> dict[str, Any]:
        """The cluster as TF_CONFIG has it: a list for each job, or a mapping for one with gaps."""
        return {
            job: {index: _text(tasks[index]) for index in tasks} if self.is_sparse(job) else self.job_tasks(job)
            for job, tasks in self._jobs.items()
        }

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __eq__(self, other: object) -> bool:
        return self._jobs == other._jobs if isinstance(other, ClusterSpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()})"

    def _tasks(self, job: str) -> dict[int, Address | None]:
        return self._jobs.get(job_name(job), {})

    def _check_addresses_differ(self) -> None:
        owners: dict[Address, str] = {}
        for job, tasks in self._jobs.items():
            for index, address in tasks.items():
                field = f"cluster.{job}[{index}]"
                if address and (owner := owners.setdefault(address, field)) != field:
                    raise ValueError(f"{field}: {address} is also the address of {owner}. Give each task its own port.")


def _text(address: Address | None) -> str | None:
    return None if address is None else str(address)


def _entries(name: object, tasks: object) -> list[tuple[object, object]]:
    """A job's pairs of index and address, unchecked."""
    if isinstance(tasks, Mapping):
        return list(tasks.items())
    if isinstance(tasks, str | Address):
        tasks = str(tasks).replace(",", " ").split()
    if tasks is not None and not isinstance(tasks, Sequence):
        raise ValueError(f"cluster.{name}: {quote(tasks)} is not a list of addresses, such as ['node1:2222'].")
    return list(enumerate(tasks or ()))


def _read_job(name: str, entries: Iterable[tuple[object, object]]) -> dict[int, Address | None]:
    tasks: dict[int, Address | None] = {}
    for key, address in entries:
        with reading(f"cluster.{name}[{quote(key)}]"):
            index = whole_number(key)
            check_size(index + 1)
            if index in tasks:
                raise ValueError(f"task {index} is given twice. Keep one.")
            tasks[index] = None if address is None else Address.parse(address)
    return dict(sorted(tasks.items()))
