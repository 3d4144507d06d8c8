"""The models and batches that are timed."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from shoal.cli.transformer import Transformer

Batch = tuple[torch.Tensor, torch.Tensor]


class Workload(NamedTuple):
    """A model, and how to make a global batch for it."""

    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]

    def seeded(self) -> tuple[nn.Module, list[Batch]]:
        """The weights and the batches that every contender has."""
        torch.manual_seed(0)
        return self.model(), [self.batch() for _ in range(16)]

    def export(self, path: str) -> None:
        """Writes those for a peer that has no PyTorch."""
        model, batches = self.seeded()
        inputs, labels = map(torch.stack, zip(*batches, strict=True))
        np.savez(path, **model.state_dict(), **{"@inputs": inputs, "@labels": labels})  # type: ignore[arg-type]


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    """The loss of every workload."""
    inputs, labels = batch
    scores = model(inputs)
    return functional.cross_entropy(
        *((scores.flatten(0, 1), labels.flatten()) if labels.ndim > 1 else (scores, labels))
    )


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[Batch], torch.Tensor]:
    def step(batch: Batch) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with ReLUs between them."""
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _cnn() -> nn.Module:
    first, second = ((nn.Conv2d(*sizes, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for sizes in ((1, 32), (32, 64)))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64 * 7 * 7, 10))


def _tokens(vocabulary: int) -> Batch:
    return torch.randint(vocabulary, (8, 32)), torch.randint(vocabulary, (8, 32))


WORKLOADS = {
    "tiny": Workload(lambda: mlp(784, 128, 10), lambda: (torch.randn(64, 784), torch.randint(10, (64,)))),
    "wide": Workload(
        lambda: mlp(1024, 2048, 2048, 2048, 10), lambda: (torch.randn(64, 1024), torch.randint(10, (64,)))
    ),
    "cnn": Workload(_cnn, lambda: (torch.randn(64, 1, 28, 28), torch.randint(10, (64,)))),
    "lm": Workload(lambda: Transformer(8192, 32, 256, 4), lambda: _tokens(8192)),
    "rec": Workload(
        lambda: nn.Sequential(nn.Embedding(500_000, 32), nn.Flatten(), mlp(832, 256, 2)),
        lambda: (torch.randint(500_000, (512, 26)), torch.randint(2, (512,))),
    ),
}

STANDARD = list(WORKLOADS)

# Shoal's worst case, which runs only when it is asked for: 330 tensors, and almost no arithmetic.
WORKLOADS["deep"] = Workload(lambda: mlp(*[16] * 166), lambda: (torch.randn(64, 16), torch.randint(16, (64,))))

MANY_MODULES = Workload(lambda: Transformer(8192, 32, 256, 18), lambda: _tokens(8192))
"""The model of lm with 18 layers, which makes 167 modules."""
