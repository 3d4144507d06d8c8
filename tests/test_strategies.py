"""Building strategies, and what they keep in memory."""

import sys

import pytest
import torch
from plain import batches, mlp, on_each, train, training_step
from setups import CENTRAL_2, CENTRAL_3, MIRRORED_2, slow
from torch import nn

import shoal
from shoal.cluster.devices import DeviceName
from shoal.testing import strategies
from shoal.torch_internals import CAN_SWAP_MEMORY


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("cuda:1", "cuda:1"),
        ("/GPU:1", "gpu:1"),
        (" CPU ", "cpu:0"),
        ("/device:CPU:2", "cpu:2"),
        ("/physical_device:GPU:0", "gpu:0"),
        ("/job:localhost/replica:0/task:0/device:GPU:3", "gpu:3"),
        (torch.device("cuda", 2), "cuda:2"),
    ],
)
def test_device_names(written, meant):
    assert str(DeviceName.parse(written)) == meant


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: shoal.MirroredStrategy(["cpu:0", "cuda:99"]), "'cuda:99' does not exist"),
        (lambda: shoal.OneDeviceStrategy("abacus"), "'abacus' does not exist"),
        (lambda: shoal.OneDeviceStrategy("cpu:-1"), "'cpu:-1' is not the name"),
        (lambda: shoal.MirroredStrategy(2), "devices=2 is not a list"),
        (lambda: shoal.MirroredStrategy(["cpu"], "nccl"), "cross_device_ops='nccl'"),
        (lambda: shoal.MirroredStrategy(["cpu"], loss_reduction="max"), "loss_reduction cannot be 'max'"),
        (lambda: shoal.get_distribution_strategy("mirored"), "Did you mean 'mirrored'"),
        (lambda: shoal.get_distribution_strategy("central_storage", 0, "nccl"), "does not apply to 'central_storage'"),
    ],
)
def test_bad_options(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (" One-Device ", shoal.OneDeviceStrategy),
        ("mirrored", shoal.MirroredStrategy),
        ("central_storage", shoal.CentralStorageStrategy),
    ],
)
def test_factory_builds_what_it_names(name, kind):
    with shoal.get_distribution_strategy(name, num_gpus=0) as strategy, shoal.get_strategy_scope(strategy):
        assert type(shoal.get_strategy()) is kind
        assert (strategy.num_replicas_in_sync, strategy.device, strategy.is_chief) == (1, torch.device("cpu"), True)
    with pytest.raises(RuntimeError, match="has been closed"):
        strategy.run(print)


def test_scope_of_no_strategy_does_nothing():
    with shoal.get_strategy_scope(None):
        assert not shoal.has_strategy()


def test_state_dict_is_a_plain_copy(strategy):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    step = training_step(model, optimizer)
    train(strategy, step, batches([4]))
    saved = strategy.state_dict(model), strategy.state_dict(optimizer)
    torch.testing.assert_close(saved[0], model.state_dict())
    torch.testing.assert_close(saved[1]["state"], optimizer.state_dict()["state"])
    train(strategy, step, batches([4]))
    assert not torch.equal(saved[0]["2.weight"], model[2].weight)
    assert not torch.equal(saved[1]["state"][2]["exp_avg"], optimizer.state[model[2].weight]["exp_avg"])


def test_pytorch_is_itself_outside_a_step(two):
    def functions():
        return torch.autograd.backward, torch.embedding, torch._C._nn.cross_entropy_loss

    before = functions()
    two.run(print, kwargs={"end": ""})
    assert functions() == before


def test_model_outlives_its_strategy():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It holds a `step` that no fresh helper has wrapped yet.
    step = training_step(model, optimizer)
    with MIRRORED_2.build() as strategy:
        first = train(strategy, step, batches([8]))[0]
    assert min(step(batches([8])[0]) for _ in range(3)) < first


def private_bytes(address):
    """The memory that this process alone has in the mapping at `address`, and whether that is of shared memory."""
    with open("/proc/self/smaps") as maps:
        lines = iter(maps)
        for line in lines:
            bounds = line.split()[0].split("-")
            if len(bounds) == 2 and int(bounds[0], 16) <= address < int(bounds[1], 16):
                anonymous = next(field for field in lines if field.startswith("Anonymous:"))
                return int(anonymous.split()[1]), "memfd:shoal" in line
    raise AssertionError(address)


stores_weights = pytest.mark.skipif(
    sys.platform != "linux" or not CAN_SWAP_MEMORY, reason="Needs /proc, and a PyTorch that can move a storage."
)


@stores_weights
@strategies(MIRRORED_2, CENTRAL_2)
def test_large_weights_and_their_state_exist_once(strategy):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(strategy, training_step(model, optimizer), batches())
    assert on_each(strategy, lambda: private_bytes(model[2].weight.data_ptr())) == [(0, True)] * 2
    assert private_bytes(optimizer.state[model[2].weight]["exp_avg"].data_ptr()) == (0, True)


@stores_weights
@strategies(CENTRAL_2, slow(CENTRAL_3))
def test_central_storage_keeps_every_weight_once(strategy):
    layer = nn.Linear(2, 2)
    strategy.run(lambda: layer.bias.data.add_(1))
    layer.weight.data.zero_()
    assert set(on_each(strategy, lambda: private_bytes(layer.bias.data_ptr()))) == {(0, True)}
