"""Resolvers: each reads one platform's description of a cluster. These are the ones that list every address."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, final

from shoal.cluster import environment
from shoal.cluster.spec import ClusterSpec, quote, reading
from shoal.cluster.task import Task
from shoal.cluster.tf_config import read_json, read_tf_config


class ClusterResolver(ABC):
    """Says which cluster this process belongs to, and which task it is. Shoal's own read the environment when built."""

    @abstractmethod
    def task(self) -> Task:
        """The cluster and this process's place in it. It is all that a subclass has to give."""

    def cluster_spec(self) -> ClusterSpec:
        """Every task's address."""
        return self.task().cluster

    @property
    def task_type(self) -> str | None:
        """This task's job, or None outside the cluster."""
        return self.task().type

    @property
    def task_id(self) -> int | None:
        """This task's index in its job."""
        return None if self.task_type is None else self.task().index

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.task().name}>"


class FixedResolver(ClusterResolver):
    """A resolver whose answer is settled when it is built, so that a bad description is an error at that line."""

    @abstractmethod
    def __init__(self, task: Task) -> None:
        self._task = task

    def task(self) -> Task:
        return self._task


@final
class SimpleClusterResolver(FixedResolver):
    """A cluster given in code. With no `task_type`, this process is a client outside it."""

    def __init__(
        self, cluster_spec: ClusterSpec | Mapping[str, Any], task_type: str | None = None, task_id: int | None = None
    ) -> None:
        cluster = ClusterSpec(cluster_spec)
        if task_type is not None and task_id is None and cluster.num_tasks(task_type) > 1:
            raise ValueError(f"task_id is missing. Say which task of the job {task_type!r} this process is.")
        super().__init__(Task(cluster, task_type, task_id or 0))


@final
class TFConfigClusterResolver(FixedResolver):
    """Reads TF_CONFIG, as people, Kubeflow's TFJob, Vertex AI and SageMaker write it."""

    def __init__(self) -> None:
        super().__init__(_read_document("TF_CONFIG"))


@final
class VertexClusterResolver(FixedResolver):
    """Reads Vertex AI's CLUSTER_SPEC, whose four worker pools are the chief, workers, servers and evaluators."""

    def __init__(self) -> None:
        super().__init__(_read_document("CLUSTER_SPEC"))


@final
class SageMakerClusterResolver(FixedResolver):
    """Reads SM_HOSTS and SM_CURRENT_HOST. Each host is one worker, which listens on `port`."""

    def __init__(self, port: int = 2222) -> None:
        listed, current = environment.required("SM_HOSTS"), environment.required("SM_CURRENT_HOST")
        example = '["algo-1", "algo-2"]'
        with reading("SM_HOSTS"):
            hosts = read_json(listed, example)
            if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
                raise ValueError(f"{quote(hosts)} is not a list of host names, such as {example}.")
            hosts = [host.strip() for host in hosts]
            cluster = ClusterSpec({"worker": [f"{host}:{port}" for host in hosts]})
        if current not in hosts:
            raise ValueError(f"SM_CURRENT_HOST: {quote(current)} is not one of SM_HOSTS, {quote(hosts)}.")
        super().__init__(Task(cluster, "worker", hosts.index(current)))


def _read_document(variable: str) -> Task:
    text = environment.text(variable)
    with reading(variable):
        return read_tf_config(text)
