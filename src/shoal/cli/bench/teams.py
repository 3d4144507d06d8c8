"""Starts contenders, and passes requests to them."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from shoal.cli.bench.contenders import MESH, MULTI_WORKER, REPLICAS, TASKS, memory_of
from shoal.cli.bench.hosts import LINK, Host
from shoal.cli.bench.workloads import WORKLOADS
from shoal.cluster.ports import free_addresses
from shoal.cluster.spec import Address, ClusterSpec
from shoal.cluster.task import Task
from shoal.cluster.tf_config import write_tf_config

_SERVE = "from shoal.cli.bench.contenders import main; main()"
_PORT = 2222  # On hosts that are made for the benchmark, every port is free.


class Team:
    """The processes of one contender. Between requests they sleep."""

    def __init__(
        self, name: str, hosts: Sequence[Host] = (), replicas: int = REPLICAS, python: Path | None = None
    ) -> None:
        """The replicas are divided among `hosts`, or else are all on this one. TensorFlow and JAX have a `python`."""
        self.name, self._is_foreign = name, python is not None
        self._folder = tempfile.TemporaryDirectory(prefix="shoal-bench")
        ranks = 1 if python else {"shoal": 1, MESH: 1, "one process": 1, MULTI_WORKER: TASKS}.get(name, replicas)
        cluster = ClusterSpec({"worker": [Address(host.address, _PORT) for host in hosts] or free_addresses(TASKS)})
        interface = LINK if hosts else "lo" if sys.platform == "linux" else "lo0"
        self._processes = []
        for rank in range(ranks):
            command = [sys.executable, "-c", _SERVE, json.dumps([name, rank, f"{self._folder.name}/store", replicas])]
            variables = {**os.environ, "GLOO_SOCKET_IFNAME": interface}
            if name == MULTI_WORKER:
                variables["TF_CONFIG"] = write_tf_config(Task(cluster, "worker", rank))
            if python is not None:
                command = [str(python), "-P", str(Path(__file__).with_name("foreign_peer.py")), name]
                variables["TF_CPP_MIN_LOG_LEVEL"] = "3"
            if hosts:
                command = hosts[rank * len(hosts) // ranks].command(*command)
            self._processes.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)
            )

    def __enter__(self) -> Self:
        self.answer()
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()
        self._folder.cleanup()

    def load(self, workload: str) -> None:
        if self._is_foreign:
            WORKLOADS[workload].export(path := f"{self._folder.name}/workload.npz")
            self.ask("load_exported", workload=workload, path=path)
        else:
            self.ask("load", workload=workload)

    def ask(self, method: str, **arguments: Any) -> Any:
        """Has every process call a method of its `Contender`, and returns the first one's result."""
        for process in self._processes:
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
        return self.answer()

    def answer(self) -> Any:
        """Waits for every process's next line."""
        lines = [process.stdout.readline() for process in self._processes if process.stdout]
        if not all(lines):
            raise RuntimeError(f"The contender {self.name!r} has failed. Its error is above.")
        return json.loads(lines[0])

    def processes(self) -> list[psutil.Process]:
        """Helpers included."""
        own = [psutil.Process(process.pid) for process in self._processes]
        return [member for process in own for member in (process, *process.children())]

    def memory(self) -> int:
        """The bytes that its processes use."""
        return memory_of(psutil.Process(process.pid) for process in self._processes)


def mpi_command() -> list[str] | None:
    """What starts MPI's ranks, if `pip install mpich mpi4py` has been run here."""
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    has_mpi = launcher is not None and importlib.util.find_spec("mpi4py") is not None
    return [str(launcher), "-n", str(REPLICAS), sys.executable] if has_mpi else None


def run_peer(python: Sequence[str], script: str, *arguments: int) -> float:
    """Runs one of the peers' scripts afresh, since an idle MPI rank would spin, and returns what it prints."""
    command = [*python, str(Path(__file__).with_name(script)), json.dumps(arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"{script} has failed under {python[0]}:\n{finished.stderr}")
    return float(finished.stdout)
