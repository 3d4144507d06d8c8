"""What the stored checkpoints hold. Each was written once, by running this file, and must never be written again."""

import random
from pathlib import Path

import numpy as np
import torch

import shoal
from shoal.checkpoint import manifest

PROGRESS = {"epoch": 2, "best": float("inf"), 7: (None, True, "é", b"\0"), "seen": {1, 2}, "path": Path("a/b")}
WEIGHT = torch.tensor([[1.0, -2.0], [0.5, 4.0]])


def build():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "count": shoal.Variable(0), "progress": {}, "arrays": {}}


def arrays():
    return {"half": WEIGHT.bfloat16(), "complex": WEIGHT.cdouble(), "numpy": np.arange(3), "sparse": WEIGHT.to_sparse()}


def fill(objects):
    weight = objects["model"][0].weight
    weight.data, weight.grad = 2 * WEIGHT, 2 * WEIGHT
    objects["optimizer"].step()
    objects["count"].assign(41)
    objects["progress"].update(PROGRESS)
    objects["arrays"].update(arrays())
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(5)


def check(objects):
    weight = objects["model"][0].weight
    momentum = objects["optimizer"].state[weight]["momentum_buffer"]
    torch.testing.assert_close([weight, weight.grad, momentum], [WEIGHT, 2 * WEIGHT, 2 * WEIGHT], rtol=0, atol=0)
    torch.testing.assert_close(objects["arrays"], arrays(), rtol=0, atol=0)
    assert (objects["count"].item(), objects["progress"]) == (41, PROGRESS)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(5))
    assert (random.random(), np.random.rand()) == (random.Random(5).random(), np.random.RandomState(5).rand())


if __name__ == "__main__":
    (directory := Path(__file__).with_name(f"version-{manifest.VERSION}")).mkdir()
    fill(objects := build())
    shoal.Checkpoint(shoal.get_strategy(), directory, **objects).save(3)
