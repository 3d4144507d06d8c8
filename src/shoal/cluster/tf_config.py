"""The JSON document of TF_CONFIG, in each platform's dialect."""

import json
from collections import Counter
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from shoal.cluster.spec import ClusterSpec, job_name, quote, reading, whole_number
from shoal.cluster.task import Task

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_PLATFORM_KEYS = {"environment", "job", "rpc_layer", "session_master"}


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _ignore_case(cls, section: Any) -> Any:
        if isinstance(section, dict):
            return _without_repeats([(key.strip().lower(), value) for key, value in section.items()])
        return section


class _Role(_Section):
    type: str | None = None
    index: Any = None


class _Document(_Section):
    cluster: dict[str, Any] | None = None
    sparse_cluster: dict[str, Any] | None = Field(None, alias="sparsecluster")
    task: _Role | None = None


def read_tf_config(text: str) -> Task:
    """The task that a document describes. An empty one describes a local run."""
    try:
        document = _Document.model_validate(read_json(text or "{}", _EXAMPLE))
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "the document"
        cause = "an object is expected" if fault["type"] == "model_type" else fault["msg"].lower()
        raise ValueError(f"{field} is {quote(fault['input'])}: {cause}. An example: {_EXAMPLE}") from None

    jobs = document.cluster or document.sparse_cluster or {}
    cluster = ClusterSpec(jobs)
    _check_addresses_are_given(cluster)
    # A misspelt key would make every task believe that it works alone.
    missing = "cluster" if not jobs else "task" if document.task is None else None
    if missing and (unknown := set(document.model_extra or ()) - _PLATFORM_KEYS):
        raise ValueError(f"{missing} is missing, and {quote(min(unknown))} is not a known key. An example: {_EXAMPLE}")
    role = document.task or _Role()
    if not role.type:
        if role.index is not None and jobs:
            raise ValueError(f"task.type is missing. An example: {_EXAMPLE}")
        return Task(cluster)
    if role.index is None:
        raise ValueError(f"task.index is missing. An example: {_EXAMPLE}")
    if document.cluster or document.sparse_cluster is None:
        return Task(cluster, role.type, role.index)
    return _dynamic_task(cluster, role.type, role.index)


def write_tf_config(task: Task) -> str:
    role = {} if task.type is None else {"type": task.type, "index": task.index}
    return json.dumps({"cluster": task.cluster.as_dict(), "task": role})


def read_json(text: str, example: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON at character {error.pos}, {quote(text[error.pos : error.pos + 20])}: {error.msg}. "
            f"An example: {example}"
        ) from None
    except RecursionError:
        raise ValueError(f"the JSON is nested too deeply. An example: {example}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON readers keep the last of two equal keys, which would drop a job in silence."""
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quote(key)} is given twice. Keep one.")
    return mapping


def _check_addresses_are_given(cluster: ClusterSpec) -> None:
    for job in cluster.jobs:
        for index in cluster.task_indices(job):
            if cluster.address(job, index) is None:
                raise ValueError(f"cluster.{job}[{index}] is null. Write a host and a port, such as 'node1:2222'.")


def _dynamic_task(cluster: ClusterSpec, type_: str, index: Any) -> Task:
    """Kubeflow's dynamic workers: a server sees a list of itself alone, and the chief does not see even itself."""
    with reading("task.type"):
        job = job_name(type_)
    with reading("task.index"):
        index = whole_number(index)
    own = cluster.job_tasks(job)
    if not own or (job == "ps" and len(own) == 1):
        cluster = ClusterSpec(cluster.as_dict() | {job: {index: own[0] if own else None}})
    return Task(cluster, job, index, sees_whole_cluster=False)
