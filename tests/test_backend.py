"""`init_process_group("shoal")`, in scripts that know nothing else of Shoal."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from plain import assert_same, batches, loss_of, mlp, training_step
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal.autoload import register_backend
from shoal.testing import MultiProcessRunner, point


def join(folder, size, backend="shoal"):
    register_backend()  # Importing torch does so once Shoal is installed.
    rank = shoal.TFConfigClusterResolver().task_id
    dist.init_process_group(backend, init_method=f"file://{folder}/{backend}", rank=rank, world_size=size)
    return rank


def collectives(rank):
    def own(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel()).view(shape) % 7 + rank).to(dtype)

    results = []
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT):
        results += [own(3), own(700, 500), own(2, dtype=torch.int64)]
        for tensor in results[-3:]:
            dist.all_reduce(tensor, op, async_op=True).wait()
    dist.broadcast(sent := own(4), 1)
    dist.all_gather(parts := [own(2) for _ in range(3)], own(2))
    dist.all_gather_into_tensor(joined := own(6), own(2))
    dist.reduce_scatter_tensor(scattered := own(200_000), own(600_000))
    dist.all_to_all_single(swapped := own(6), own(6))
    dist.scatter(given := own(1), [own(1) + other for other in range(3)] if rank == 2 else None, 2)
    dist.gather(own(1), taken := [own(1) for _ in range(3)] if rank == 0 else None)
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    dist.all_reduce(sparse := own(3).to_sparse())
    if (pair := dist.new_group([0, 2])) != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(results[0], group=pair)
    dist.barrier()
    return results, sent, parts, joined, scattered, swapped, given, taken, objects, sparse.to_dense()


@pytest.mark.filterwarnings("ignore")
def test_collectives_give_what_gloos_do(tmp_path):
    def task(backend):
        return collectives(join(tmp_path, 3, backend))

    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ours, gloos = (MultiProcessRunner(task, {"worker": 3}, args=[name], env=env).run() for name in ("shoal", "gloo"))
    assert_same(ours, gloos)


def sharded(model):
    for layer in (*model[::2], model):
        fully_shard(layer, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_unmodified_training(tmp_path, wrap):
    def train(wrap, part):
        torch.manual_seed(0)
        model = wrap(mlp())
        step = training_step(model, torch.optim.Adam(model.parameters()))
        for x, y in batches([8] * 3):
            step((x[part], y[part]))
        return loss_of(model, batches()[0]).item()

    def task():
        rank = join(tmp_path, 2)
        return train(wrap, slice(4 * rank, 4 * rank + 4))

    expected = train(lambda model: model, slice(None))
    assert list(MultiProcessRunner(task, {"worker": 2}).run().values()) == pytest.approx([expected] * 2)


def test_dead_rank_is_an_error(tmp_path):
    def task():
        join(tmp_path, 2)
        point("joined")
        with pytest.raises(shoal.UnavailableError, match="Rank 1 has ended"):
            dist.barrier()

    with MultiProcessRunner(task, {"worker": 2}) as runner:
        runner.kill("worker 1", at="joined")
        assert runner.join("worker 0") == {"worker 0": None}


def test_importing_torch_registers_it():
    code = "import torch, sys; print(torch.distributed.Backend.SHOAL, [m for m in sys.modules if 'shoal.' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "shoal ['shoal.autoload']\n"
