"""What can be shown without a TPU: the set-up of processes, against a stand-in for TorchTPU, and steady shapes."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from plain import Plain, assert_same, batches, mlp, train, training_step
from setups import MIRRORED_2, slow
from torch.nn import functional as F

import shoal
from shoal.cluster.ports import free_addresses
from shoal.runtime.memory import checksum
from shoal.testing import strategies

STAND_IN = Path(__file__).with_name("tpu_stand_in")
anywhere = strategies("one_device_strategy", MIRRORED_2, *slow(shoal.testing.multi_worker_mirrored_2x2_cpu))


@pytest.fixture
def start(tmp_path):
    """Starts one of the stand-in's scripts, in a process whose PyTorch loads the stand-in as it would TorchTPU."""
    (metadata := tmp_path / "torch_tpu-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: torch_tpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_tpu = torch_tpu:load\n")
    path = os.pathsep.join(map(str, [STAND_IN, tmp_path, *sys.path]))
    inherited = {name: value for name, value in os.environ.items() if "TPU_" not in name}
    processes = []

    def start(script, cores=4, **variables):
        variables = inherited | {"PYTHONPATH": path, "STAND_IN_CORES": str(cores)} | variables
        processes.append(subprocess.Popen([sys.executable, STAND_IN / "scripts.py", script], env=variables))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "script",
    ["chosen_cores", *(pytest.param(name, marks=pytest.mark.slow) for name in ("one_core", "used_too_early", "mesh"))],
)
def test_on_the_stand_in(start, script):
    assert start(script).wait() == 0


@pytest.mark.slow
def test_a_slice_of_two_hosts(start):
    platform = {
        "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.2",
        "TORCH_TPU_TOPOLOGY": "2,2,1",
        "MASTER_PORT": str(free_addresses(1)[0].port),
    }
    hosts = [start("two_hosts", 2, TPU_WORKER_ID=host, **platform) for host in "01"]
    assert [host.wait() for host in hosts] == [0, 0]


@pytest.mark.slow
def test_a_missing_tpu_is_named(start):
    assert start("no_tpu", 0).wait() == 0


@pytest.mark.skipif(find_spec("torch_tpu") is not None, reason="TorchTPU is installed.")
def test_a_missing_extra_is_named():
    with pytest.raises(RuntimeError, match="not installed: pip install 'torch-tpu"):
        shoal.get_distribution_strategy("tpu")


@anywhere
def test_padded_batches_have_one_shape_and_give_plain_numbers(strategy):
    data, expected, model = batches((12, 7, 1, 12, 2)), mlp(), mlp()
    model.load_state_dict(expected.state_dict())
    losses = train(Plain(), training_step(expected, torch.optim.Adam(expected.parameters())), data)

    def masked_loss(model, pair):
        (x, y), mask = pair
        assert len(x) == len(y) == len(mask) == 12 // shoal.get_strategy().num_replicas_in_sync
        return shoal.global_mean(F.cross_entropy(model(x), y, reduction="none"), mask)

    step = training_step(model, torch.optim.Adam(model.parameters()), masked_loss)
    results = [strategy.run(step, args=(pair,)) for pair in strategy.distribute_dataset(data).padded()]
    assert_same([strategy.reduce("mean", loss) for loss in results], losses)
    assert_same(model, expected)


@anywhere
def test_the_mask_picks_the_real_examples_of_every_kind_of_column(strategy):
    data = [{"x": torch.arange(n), "y": np.arange(n), "names": list(map(str, range(n)))} for n in (8, 0, 5, 1)]

    def columns(batch):
        return torch.stack([batch["x"], torch.tensor(batch["y"]), torch.tensor(list(map(int, batch["names"])))], 1)

    real = [
        strategy.gather(strategy.run(columns, args=(batch,)))[strategy.gather(mask)].tolist()
        for batch, mask in strategy.distribute_dataset(data).padded()
    ]
    assert real == [[[row] * 3 for row in range(n)] for n in (8, 5, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_checksum_notices_a_change_and_a_swap(dtype):
    values = torch.arange(9).to(dtype)
    variants = values, values.flip(0), values.roll(4), values + (values == 8)
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(values.clone()) == checksum(values)
