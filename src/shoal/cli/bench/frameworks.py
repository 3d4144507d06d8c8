"""Accelerate and Lightning Fabric, set up as tuned DDP is, in a process that has joined its group."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

TUNED_DDP: dict[str, Any] = {"gradient_as_bucket_view": True, "static_graph": True}

Prepared = tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[torch.Tensor], object]]
"""A model, its optimizer, and what takes the place of `backward`."""


class Framework(NamedTuple):
    package: str
    prepare: Callable[[torch.nn.Module, torch.optim.Optimizer], Prepared]


def _on_accelerate(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Prepared:
    import accelerate

    _describe_the_group()
    options = accelerate.DistributedDataParallelKwargs(**TUNED_DDP)
    accelerator = accelerate.Accelerator(cpu=True, kwargs_handlers=[options])
    model, optimizer = accelerator.prepare(model, optimizer)
    return model, optimizer, accelerator.backward


def _on_fabric(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Prepared:
    import lightning_fabric

    _describe_the_group()
    strategy = lightning_fabric.strategies.DDPStrategy(**TUNED_DDP)
    fabric = lightning_fabric.Fabric(accelerator="cpu", strategy=strategy, devices=dist.get_world_size())
    fabric.launch()
    model, optimizer = fabric.setup(model, optimizer)
    return model, optimizer, fabric.backward


def _describe_the_group() -> None:
    """As torchrun would. The group exists already, so nothing connects to this address."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="bench")
    os.environ.update(OMP_NUM_THREADS=str(torch.get_num_threads()))


FRAMEWORKS = {
    "Accelerate": Framework("accelerate", _on_accelerate),
    "Lightning Fabric": Framework("lightning_fabric", _on_fabric),
}


def installed_frameworks() -> list[str]:
    return [name for name, framework in FRAMEWORKS.items() if importlib.util.find_spec(framework.package)]
