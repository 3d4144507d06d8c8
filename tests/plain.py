"""Comparing a strategy with plain PyTorch."""

import zlib

import torch
from torch import nn
from torch.nn import functional as F

import shoal

WIDTH = 130  # A square layer of this width is large enough for its update to be split.
SIZES = (12, 7, 1, 2, 11)  # Even, uneven, and too small for every replica to get an example.


def mlp(dtype=torch.float64):
    layers = nn.Linear(5, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3)
    return nn.Sequential(*layers).to(dtype)


def batches(sizes=SIZES, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(size, 5, dtype=dtype, generator=generator), torch.randint(3, (size,), generator=generator))
        for size in sizes
    ]


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def training_step(model, optimizer, loss_of=loss_of):
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    return step


class Plain:
    """Does what a strategy does, with no part of Shoal."""

    device = torch.device("cpu")

    def shard(self, model, plan=None):
        return model

    def distribute_dataset(self, data):
        return data

    def run(self, fn, args=()):
        return fn(*args)

    def reduce(self, op, value):
        return value.detach()

    def gather(self, value):
        return value.detach()


def train(strategy, step, data):
    return [strategy.reduce("mean", strategy.run(step, args=(batch,))) for batch in strategy.distribute_dataset(data)]


def assert_like_plain(strategy, script, **tolerance):
    """`script(strategy)` returns a nest of tensors, modules and optimizers, which must match plain PyTorch's."""
    torch.manual_seed(0)
    expected = script(Plain())
    torch.manual_seed(0)
    with strategy.scope():
        actual = script(strategy)
    if splits_models(strategy):
        actual = [strategy.state_dict(item) if hasattr(item, "state_dict") else item for item in actual]
        expected = [item.state_dict() if hasattr(item, "state_dict") else item for item in expected]
    assert_same(actual, expected, **tolerance)
    for module in (item for item in actual if isinstance(item, nn.Module)):
        assert_alike_everywhere(strategy, module)


def splits_models(strategy):
    """Then the script has only its own piece of each weight that `strategy.shard` was given."""
    return isinstance(strategy, shoal.MeshStrategy) and strategy.mesh.ndim > 1


def gradients(strategy, model):
    def read():
        return [weight.grad for weight in model.parameters()]

    return on_each(strategy, read)[0] if splits_models(strategy) else read()


def assert_same(actual, expected, **tolerance):
    if isinstance(expected, nn.Module | torch.optim.Optimizer):
        assert_same(actual.state_dict(), expected.state_dict(), **tolerance)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], **tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, **tolerance)
    elif isinstance(expected, torch.Tensor | float):
        if isinstance(expected, torch.Tensor) and expected.is_sparse:
            assert actual.is_sparse
            actual, expected = actual.to_dense(), expected.to_dense()
        torch.testing.assert_close(actual, expected, check_device=False, **tolerance)
    else:
        assert actual == expected


def assert_alike_everywhere(strategy, module):
    for state in on_each(strategy, lambda: module.state_dict()):
        torch.testing.assert_close(state, module.state_dict(), rtol=0, atol=0, check_device=False)
    on_every_task = strategy.gather(strategy.run(lambda: torch.tensor([checksum(module.state_dict())])))
    assert len(on_every_task.unique(dim=0)) == 1


def checksum(state):
    return [zlib.crc32(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy()) for tensor in state.values()]


def on_each(strategy, fn, *args):
    """What `fn` returns on each of this task's replicas."""
    return list(strategy.local_results(strategy.run(fn, args=args)))


def replica_id():
    return shoal.get_replica_context().replica_id_in_sync_group
