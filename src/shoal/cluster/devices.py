"""Device names, as PyTorch and TensorFlow write them."""

import re
from typing import NamedTuple

_NAME = re.compile(
    r"(?:/job:localhost)?(?:/replica:0)?(?:/task:0)?/?(?:(?:physical_)?device:)?([a-z]+)(?:\s*:\s*(\d{1,4}))?"
)


class DeviceName(NamedTuple):
    """A kind of device and an index. `gpu` stands for whichever accelerator the machine has."""

    kind: str
    number: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"

    @classmethod
    def parse(cls, name: object) -> "DeviceName":
        """Reads `cuda:1`, `/GPU:1`, `/device:CPU:0`, `cpu` or a `torch.device`."""
        match = _NAME.fullmatch(str(name).strip().lower())
        if match is None:
            raise ValueError(
                f"{name!r} is not the name of a local device. Write a kind and an index, "
                "such as 'cpu:0', 'cuda:1' or '/GPU:1'."
            )
        return cls(match[1], int(match[2] or 0))
