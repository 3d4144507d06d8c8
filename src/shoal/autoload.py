"""What PyTorch calls as it is imported, so that `init_process_group("shoal")` needs no import of Shoal."""

import importlib
from typing import Any


def register_backend() -> None:
    """Registers the name. Nothing more is loaded until a group is made."""
    import torch.distributed as dist

    def create(*arguments: Any) -> Any:
        return importlib.import_module("shoal.collectives.backend").create(*arguments)

    if dist.is_available():
        dist.Backend.register_backend("shoal", create, devices=["cpu", "cuda"])
