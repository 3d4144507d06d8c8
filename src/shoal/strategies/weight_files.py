"""A model's weights in safetensors files, read a few rows at a time."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from shoal.plain_data import Rows

Source = str | os.PathLike[str] | Mapping[str, torch.Tensor]


@final
class _FileRows(Rows):
    def __init__(self, path: Path, name: str, shape: list[int], dtype: torch.dtype) -> None:
        self._path, self._name, self.shape, self.dtype = path, name, torch.Size(shape), dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        with safe_open(self._path, "pt") as file:  # Opened each time, so that the pages read so far are let go.
            rows: torch.Tensor = file.get_slice(self._name)[start:stop]
            return rows.to(self.dtype, copy=True)


def state_for(model: nn.Module, source: Source) -> dict[str, Any]:
    """A `state_dict` with the model's own names and dtypes. Of tied weights, one is enough."""
    stored, own = source if isinstance(source, Mapping) else _list(Path(source)), model.state_dict(keep_vars=True)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # transformers may save a model without its head.
    found = {id(own[name]): key for name in own for key in (name.removeprefix(prefix), name) if key in stored}
    if missing := [name for name, tensor in own.items() if id(tensor) not in found]:
        raise ValueError(
            f"The weights lack {len(missing)} of the model's tensors, such as {missing[:3]}. They have names such "
            f"as {list(stored)[:3]}. Give the weights of this model."
        )
    return {name: _checked(name, tensor, stored[found[id(tensor)]], found[id(tensor)]) for name, tensor in own.items()}


def _list(path: Path) -> dict[str, Path]:
    if not (files := sorted(path.glob("*.safetensors")) if path.is_dir() else [path] if path.exists() else []):
        raise FileNotFoundError(f"{str(path)!r} has no weights. Give a safetensors file, or a folder of them.")
    names: dict[str, Path] = {}
    for each in files:
        try:
            with safe_open(each, "pt") as file:
                names |= dict.fromkeys(file.keys(), each)
        except SafetensorError as error:
            raise ValueError(f"{str(each)!r} is not a whole safetensors file: {error}.") from None
    return names


def _checked(name: str, own: torch.Tensor, stored: Any, key: str) -> Any:
    if isinstance(stored, Path):
        with safe_open(stored, "pt") as file:
            shape = file.get_slice(key).get_shape()
            stored = _FileRows(stored, key, shape, own.dtype) if shape else file.get_tensor(key)
    if isinstance(own, torch.Tensor) and stored.shape != own.shape:
        raise ValueError(
            f"{name} has the shape {tuple(own.shape)} in the model, and {tuple(stored.shape)} in the weights. "
            "Give the weights of this model."
        )
    return stored
