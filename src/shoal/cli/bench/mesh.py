"""The suites for sharded models, and for the `shoal` backend of `torch.distributed`."""

import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
from safetensors.torch import save_file

from shoal.cli.bench.contenders import DDP_ON_SHOAL, LARGE, MESH
from shoal.cli.bench.measuring import Settings, Table, compare_steps
from shoal.cli.bench.teams import Team

_SHARDS = 4
_MEMORY_STEPS = 3


def mesh(settings: Settings) -> Iterator[Table]:
    """The time of a step with the parameters sharded over two processes. By default on wide and lm."""
    workloads = [name for name in settings.workloads if name in ("wide", "lm")] or settings.workloads
    yield compare_steps("ms per step, in two shards", MESH, "FSDP2", workloads, settings)


def backend(settings: Settings) -> Iterator[Table]:
    """What an unchanged DDP script gains from `init_process_group("shoal")`, against Gloo."""
    yield compare_steps("ms per step of DDP", DDP_ON_SHOAL, "tuned DDP", settings.workloads, settings)


def mesh_memory(settings: Settings) -> Iterator[Table]:
    """The largest resident size that any one process reaches in loading and training, above its idle size."""
    table, losses = Table(f"MB at the peak of one process, in {_SHARDS} shards"), []
    with tempfile.TemporaryDirectory(prefix="shoal-bench") as folder:
        save_file(LARGE.model().state_dict(), path := f"{folder}/weights.safetensors")
        for name in (MESH, "one process"):
            with Team(name, replicas=_SHARDS) as team:
                idle = {process: _forget_peak(process) for process in team.processes()}
                team.ask("load_large", path=path)
                losses.append([team.ask("next_loss") for _ in range(_MEMORY_STEPS)])
                table.add(name, "large lm", max(_peak(process) - size for process, size in idle.items()) / 1e6)
    if not all(math.isclose(*pair, rel_tol=1e-2) for pair in zip(*losses, strict=True)):
        raise RuntimeError(f"The sharded model's losses are {losses[0]}, and plain PyTorch's are {losses[1]}.")
    table.add_ratio(MESH, "one process")
    yield table


def _forget_peak(process: psutil.Process) -> int:
    """Returns the present size, from which the kernel counts the peak anew."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return _peak(process)


def _peak(process: psutil.Process) -> int:
    """Shared pages and those of mapped files count in full."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kilobytes) * 1024
