"""Every suite by name, and what it needs of the machine."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch

from shoal.cli.bench import mesh, multi_worker, scaling, suites
from shoal.cli.bench.checkpoints import checkpoints
from shoal.cli.bench.estimator import estimator
from shoal.cli.bench.hosts import can_make_hosts
from shoal.cli.bench.measuring import Settings, Table
from shoal.cli.bench.one_gpu import one_gpu
from shoal.cli.bench.parameter_server import can_hold_large_table, large_table, parameter_server
from shoal.cli.bench.workloads import STANDARD, WORKLOADS


class Suite(NamedTuple):
    run: Callable[[Settings], Iterator[Table]]
    is_possible: Callable[[], bool] = lambda: True
    needs: str = ""


_NAMESPACES = can_make_hosts, "Linux, iproute2, and root or user namespaces"

SUITES = {
    "steps": Suite(suites.steps),
    "all_reduce": Suite(suites.all_reduce),
    "calls": Suite(suites.calls),
    "scaling": Suite(scaling.scaling),
    "start_up": Suite(scaling.start_up),
    "leaks": Suite(suites.leaks),
    "checkpoints": Suite(checkpoints),
    "workers": Suite(multi_worker.workers),
    "link": Suite(partial(multi_worker.link, per_host=1), *_NAMESPACES),
    "link_2x2": Suite(partial(multi_worker.link, per_host=2), *_NAMESPACES),
    "mesh": Suite(mesh.mesh),
    "mesh_memory": Suite(mesh.mesh_memory, lambda: sys.platform == "linux", "Linux"),
    "backend": Suite(mesh.backend),
    "parameter_server": Suite(parameter_server),
    "large_table": Suite(large_table, can_hold_large_table, "Linux, and 8 GB free in memory and on disk"),
    "estimator": Suite(estimator),
    "one_gpu": Suite(one_gpu, torch.cuda.is_available, "a CUDA device"),
}


def chosen_suites(names: list[str] | None) -> list[str]:
    """By default, all that this machine can run."""
    if not names:
        return [name for name, suite in SUITES.items() if suite.is_possible()]
    for name in (chosen := _known("--suite", names, SUITES)):
        if not SUITES[name].is_possible():
            raise ValueError(f"--suite {name} needs {SUITES[name].needs}.")
    return chosen


def chosen_workloads(names: list[str] | None) -> list[str]:
    return _known("--workload", names or STANDARD, WORKLOADS)


def _known(option: str, names: list[str], choices: Mapping[str, object]) -> list[str]:
    for name in names:
        if name not in choices:
            raise ValueError(f"{option} {name!r} is unknown. The choices are {', '.join(choices)}.")
    return list(dict.fromkeys(names))
