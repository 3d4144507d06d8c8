"""`shoal launch`: checks its options, and chooses where the tasks run."""

import importlib.util
import os
from functools import partial

from shoal.launcher.job import Job
from shoal.launcher.supervisor import launch


def python_arguments(script: str, arguments: list[str], *, is_module: bool) -> list[str]:
    if is_module:
        return ["-m", script, *arguments]
    if not os.path.exists(script):
        raise ValueError(f"The script {script!r} does not exist. Give a Python file, or a module after -m.")
    return ["--", script, *arguments]


def run(job: Job, ray: str | None, cpus: float | None, gpus: float | None) -> int:
    """Returns the job's exit status."""
    if ray is None:
        if cpus is not None or gpus is not None:
            raise ValueError("--cpus-per-task and --gpus-per-task apply only with --ray. Local tasks share this host.")
        return launch(job)
    if ray.strip() in ("", "local"):  # Ray would start a cluster of its own.
        raise ValueError(f"--ray {ray!r} names no running cluster. Give its head's host:port, or 'auto'.")
    if importlib.util.find_spec("ray") is None:
        raise ValueError("--ray needs Ray. Install Shoal with its 'ray' extra.")
    from shoal.launcher.ray_slots import connected, ray_slots

    with connected(ray.strip()):
        return launch(job, partial(ray_slots, cpus=1 if cpus is None else cpus, gpus=gpus or 0))
