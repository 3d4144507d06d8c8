"""What only a GPU can show. The contract suite runs on GPUs too, and `make test-gpu` runs both."""

import os

import pytest
import torch
from plain import batches, loss_of, mlp, train, training_step
from torch import nn
from torch.nn import functional as F

import shoal
from shoal.runtime.network import hosts
from shoal.strategies import layout
from shoal.testing import MultiProcessRunner, point

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a CUDA device.")

DEVICES = {"one": ["cuda:0"], "shared": ["cuda:0"] * 2, "gpu first": ["cuda:0", "cpu"], "cpu first": ["cpu", "cuda:0"]}


@pytest.fixture(scope="module", params=[*DEVICES, "all"])
def on_gpu(request):
    with shoal.MirroredStrategy(DEVICES.get(request.param)) as strategy:
        yield strategy


def plain_weights(data, loss=loss_of):
    torch.manual_seed(0)
    model = mlp()
    step = training_step(model, torch.optim.Adam(model.parameters()), loss)
    for batch in data:
        step(batch)
    return model.state_dict()


def test_a_seed_gives_the_same_weights_on_any_device(on_gpu):
    torch.manual_seed(0)
    with on_gpu.scope():
        model = mlp()
    assert model[0].weight.device == on_gpu.device
    torch.testing.assert_close(on_gpu.state_dict(model), plain_weights([]), rtol=0, atol=0)


def test_model_built_outside_is_adopted(on_gpu):
    torch.manual_seed(0)
    model = mlp()
    step = training_step(model, torch.optim.Adam(model.parameters()))
    step(batches()[0])
    train(on_gpu, step, batches()[1:])
    torch.testing.assert_close(on_gpu.state_dict(model), plain_weights(batches()))


def test_each_replica_has_its_own_stream_on_the_device(on_gpu):
    def draws():
        torch.manual_seed(0)
        results = [on_gpu.run(lambda: torch.rand(1, device=on_gpu.device)) for _ in range(2)]
        return torch.cat([*map(on_gpu.gather, results), torch.rand(1, device=on_gpu.device)]).tolist()

    assert draws() == draws()
    assert len(set(draws())) == 2 * on_gpu.num_replicas_in_sync + 1


@pytest.mark.parametrize("devices", ["one", "shared"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast_and_grad_scaler(devices, is_compiled):
    def script(strategy):
        torch.manual_seed(0)
        with strategy.scope():
            model = mlp(torch.float32)
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=2.0**20)
        loss = torch.compile(loss_of, dynamic=True) if is_compiled else loss_of

        def step(batch):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                value = loss(model, batch)
            scaler.scale(value).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            return value

        return torch.stack(train(strategy, step, batches([16], torch.float32) * 30)).cpu(), scaler.get_scale()

    with shoal.MirroredStrategy(DEVICES[devices]) as strategy:
        losses, scale = script(strategy)
    assert scale < 2.0**20  # It has overflowed, and skipped those steps everywhere.
    assert losses[-1] < 0.9 * losses[0]


def test_one_replica_does_not_wait_for_the_device():
    strategy = shoal.MirroredStrategy(["cuda:0"])
    with strategy.scope():
        model = mlp()
    step = training_step(model, torch.optim.Adam(model.parameters()))
    train(strategy, step, batches())
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = train(strategy, step, batches([8, 10_000]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.is_cuda and loss.isfinite() for loss in losses)


def join_on_nccl():
    """With too few GPUs, the tasks share one. NCCL allows that if it takes them to be on different hosts."""
    index = shoal.TFConfigClusterResolver().task_id
    if torch.cuda.device_count() < 2:
        os.environ["NCCL_HOSTID"] = str(index)
        hosts.host_identity, layout._uses_nccl = lambda: str(index), lambda *_: True
    options = shoal.CommunicationOptions(bytes_per_pack=2000, implementation="nccl")
    return shoal.MultiWorkerMirroredStrategy(None, options, devices=[f"cuda:{index % torch.cuda.device_count()}"])


def masked_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1].where(batch[0][:, 0] < 1.2, -100))


def test_nccl():
    data = batches((12, 7, 8, 6, 11, 9))

    def task():
        strategy = join_on_nccl()
        torch.manual_seed(0)
        with strategy.scope():
            model = mlp()
        step = training_step(model, torch.optim.Adam(model.parameters()), masked_loss)
        dataset = list(strategy.distribute_dataset(data))
        strategy.run(step, args=(dataset[0],))
        torch.cuda.set_sync_debug_mode("error")
        for batch in dataset[1:]:
            strategy.run(step, args=(batch,))
        torch.cuda.set_sync_debug_mode("default")
        gathered = strategy.run(lambda batch: shoal.get_replica_context().all_gather(batch[1]), args=(dataset[1],))
        return strategy.state_dict(model), strategy.local_results(gathered)[0].cpu()

    for weights, gathered in MultiProcessRunner(task, {"worker": 2}).run().values():
        torch.testing.assert_close(weights, plain_weights(data, masked_loss))
        assert torch.equal(gathered, data[1][1])


def test_task_that_dies_inside_nccl_is_no_hang():
    def task():
        strategy = join_on_nccl()

        def step():
            replica = shoal.get_replica_context()
            if replica.replica_id_in_sync_group:
                replica.group.meet("all_reduce('sum') of torch.float32 (1,)")  # It agrees to, and then never does.
                point("inside")
            return replica.all_reduce("sum", torch.ones(1, device=strategy.device)).item()

        with pytest.raises(shoal.UnavailableError) as caught:
            strategy.run(step)
        return str(caught.value)

    with MultiProcessRunner(task, {"worker": 2}, timeout=60) as runner:
        runner.kill("worker 1", at="inside")
        assert "worker 1 has died" in runner.join("worker 0")["worker 0"]
