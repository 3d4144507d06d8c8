"""What tests/test_tpu.py runs, each in a process of its own, since a process can join a slice only once."""

import os
import re
import sys

import pytest
import torch
import torch_tpu
from plain import Plain, assert_same, batches, mlp, on_each, train, training_step

import shoal
from shoal.runtime import tpu
from shoal.runtime.network import hosts

tpu.device = lambda: torch.device("cpu")


def of_each(strategy, variable):
    return on_each(strategy, lambda: sys.modules["torch_tpu"].started_with[variable])  # A name would be mirrored.


def training(strategy):
    torch.manual_seed(0)
    model = mlp()
    if type(strategy) is not Plain:
        strategy.shard(model)
    return model, training_step(model, torch.optim.Adam(model.parameters(), 0.01))


def assert_trains_like_plain(strategy):
    data = batches((8, 8, 8, 7, 1))
    expected, step = training(Plain())
    losses = train(Plain(), step, data)

    model, step = training(strategy)
    assert_same(train(strategy, step, data), losses)
    assert_same(strategy.state_dict(model), expected.state_dict())

    model, step = training(strategy)
    remaining, calls, run = iter(strategy.distribute_dataset(data)), [], strategy.run
    strategy.run = lambda *args, **kwargs: calls.append(None) or run(*args, **kwargs)
    results = [strategy.run_steps(step, remaining, steps) for steps in (2, 4, 4)]
    del strategy.run
    assert list(map(len, results)) == [2, 3, 0]
    assert len(calls) == (4 if strategy.num_replicas_in_sync > 1 else 2)
    assert_same([strategy.reduce("mean", loss) for some in results for loss in some], losses)
    assert_same(strategy.state_dict(model), expected.state_dict())


def assert_refused(message, *args, variables=(), **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dict(variables).items():
            patch.setenv(name, value)
        with pytest.raises(ValueError, match=re.escape(message)):
            shoal.TPUStrategy(*args, **kwargs)


def chosen_cores():
    for cores in (0, 5, 10**12, [], [1, 1], [4], [-1], "0,1", 1.5, [[0]]):
        assert_refused(f"cores={cores!r} is not valid: this host has 4", cores)
    assert_refused("3 cores of this TPU do not form a slice", 3)
    assert_refused("has 2 positions, and there are 4 devices", mesh={"shard": 2})
    two_hosts = {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2"}
    assert_refused("cores=2 applies to one host", 2, variables=two_hosts)
    assert_refused("Set TORCH_TPU_TOPOLOGY", variables=two_hosts)
    assert_refused("TPU_WORKER_ID is not set", variables=two_hosts | {"TORCH_TPU_TOPOLOGY": "2,4,1"})
    torchrun = {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert_refused("was started as 4 tasks", variables=torchrun)
    pinned = {"TORCH_TPU_SLICEBUILDER_ADDRESSES": "localhost:1", "TORCH_TPU_TOPOLOGY": "1,1,1"}
    assert_refused("lists 1 addresses for 4 cores", variables=pinned)

    os.environ["TORCH_TPU_DEVICES_PER_HOST"] = "4"
    with shoal.TPUStrategy([3, 2]) as strategy:
        assert torch_tpu.group_sizes == [2], "The script may use the TPU before its first step."
        assert [of_each(strategy, name) for name in ("RANK", "LOCAL_RANK")] == [["0", "1"], ["3", "2"]]
        assert on_each(strategy, lambda: "RANK" in os.environ) == [False, False]
        assert_trains_like_plain(strategy)
        assert ("allreduce", 130 * 130) in torch_tpu.calls
        with pytest.raises(TypeError, match=r"Pass iter\(dataset\)"):
            strategy.run_steps(print, [1], 1)
        with pytest.raises(ValueError, match="steps=0"):
            strategy.run_steps(print, iter([1]), 0)
    with pytest.raises(shoal.UnavailableError, match="Build one TPUStrategy"):
        shoal.TPUStrategy()


def one_core():
    with shoal.TPUStrategy([2]) as strategy:
        assert (torch_tpu.started_with["LOCAL_RANK"], torch_tpu.started_with["WORLD_SIZE"]) == ("2", "1")
        assert_trains_like_plain(strategy)


def used_too_early():
    torch.accelerator.set_device_index(0)
    with pytest.raises(shoal.UnavailableError, match=r"before torch\.manual_seed"):
        shoal.get_distribution_strategy("tpu")


def no_tpu():
    with pytest.raises(RuntimeError, match="needs a TPU, and TorchTPU finds none"):
        shoal.TPUStrategy()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    with pytest.raises(RuntimeError, match="TORCH_DEVICE_BACKEND_AUTOLOAD"):
        shoal.TPUStrategy()


def mesh():
    with shoal.TPUStrategy(mesh={"shard": 2, "model": 2}) as strategy:
        assert (strategy.mesh.shape, torch_tpu.group_sizes) == ((1, 2, 2), [4, 2, 2])
        assert_trains_like_plain(strategy)
        assert {"_allgather_base", "_reduce_scatter_base"} <= {name for name, _ in torch_tpu.calls}


def two_hosts():
    host = int(os.environ["TPU_WORKER_ID"])
    hosts.host_identity = lambda: str(host)
    with shoal.get_distribution_strategy("tpu") as strategy:
        assert (strategy.num_replicas_in_sync, strategy.is_chief) == (4, host == 0)
        assert of_each(strategy, "RANK") == [str(2 * host), str(2 * host + 1)]
        assert of_each(strategy, "LOCAL_RANK") == ["0", "1"]
        assert_trains_like_plain(strategy)


globals()[sys.argv[1]]()
