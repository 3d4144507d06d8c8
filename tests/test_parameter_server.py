"""One worker and two servers give plain PyTorch's numbers, and the coordinator always sees the servers' values."""

import copy
import gc
import io
import itertools
import json
import secrets
import traceback
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close

import shoal
from shoal import plain_data
from shoal.parameter_server import calls, journal, tables
from shoal.parameter_server.layout import Planner, layout_of


@pytest.fixture(scope="module")
def strategy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_KEY", secrets.token_hex(32))
        with shoal.ParameterServerStrategy(None, shoal.FixedShardsPartitioner(3), num_workers=1, num_ps=2) as strategy:
            yield strategy


@pytest.fixture
def coordinator(strategy):
    coordinator = shoal.ClusterCoordinator(strategy)
    yield coordinator
    coordinator.join()


def mlp(bias=True):
    return nn.Sequential(nn.Linear(5, 7, bias=bias), nn.Tanh(), nn.Linear(7, 3, bias=bias))


def dense_batches(count=6):
    return [(torch.randn(8, 5), torch.randint(3, (8,))) for _ in range(count)]


def id_batches(count=6, rows=20):
    return [(torch.randint(rows, (4, 2)), torch.randint(3, (4,))) for _ in range(count)]


def step(model, optimizers, batch):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss


def twins(strategy, build):
    """What `build` returns, once for plain PyTorch and once in the strategy's scope."""
    torch.manual_seed(1)
    plain = build()
    torch.manual_seed(1)
    with strategy.scope():
        return plain, build()


def train_both(coordinator, build, batches, fn=step):
    plain, stored = twins(coordinator.strategy, build)
    results = [coordinator.schedule(fn, (*stored, batch)) for batch in batches]
    assert_close(coordinator.fetch(results), [fn(*plain, batch).detach() for batch in batches])
    assert_close(coordinator.strategy.state_dict(stored[0]), plain[0].state_dict())
    return plain, stored


def with_optimizer(make_model, cls, **options):
    return lambda: (model := make_model(), [cls(model.parameters(), **options)])


STOCK = [cls for cls in vars(optim).values() if isinstance(cls, type) and cls is not optim.Optimizer]


@pytest.mark.parametrize("cls", [cls for cls in STOCK if cls not in (optim.LBFGS, optim.SparseAdam)])
def test_every_stock_optimizer_gives_plain_numbers_and_state(coordinator, cls):
    options = {"momentum": 0.9} if cls is optim.SGD else {}
    build = with_optimizer(lambda: mlp(bias=cls.__name__ != "Muon"), cls, lr=0.05, **options)
    (_, [plain]), (_, [stored]) = train_both(coordinator, build, dense_batches())
    for state in coordinator.strategy.state_dict(stored), stored.state_dict():
        assert_close(state["state"], plain.state_dict()["state"])
        assert state["param_groups"] == plain.state_dict()["param_groups"]


@pytest.mark.parametrize(
    ("cls", "options"), [(optim.SGD, {}), (optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {}), (optim.SparseAdam, {})]
)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(nn.Embedding(20, 3, sparse=True, padding_idx=-1), nn.Flatten()),
        lambda: nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Flatten()),
        lambda: nn.EmbeddingBag(20, 3, sparse=True, padding_idx=4),
        lambda: nn.EmbeddingBag(20, 3, sparse=True, mode="sum", max_norm=1.0),
    ],
)
def test_sparse_embeddings_give_plain_numbers_and_state(coordinator, layer, cls, options):
    build = with_optimizer(layer, cls, lr=0.1, **options)
    (_, [plain]), (_, [stored]) = train_both(coordinator, build, id_batches(12))
    expected = plain.state_dict()["state"].get(0, {})
    for name, value in coordinator.strategy.state_dict(stored)["state"].get(0, {}).items():
        assert_close(*(torch.as_tensor(each).to_dense() for each in (value, expected.pop(name))))
    assert not expected


def test_lbfgs_and_a_whole_matrix_optimizer_on_shards_are_refused_by_name(strategy, coordinator):
    _, (model, _) = train_both(coordinator, with_optimizer(mlp, optim.SGD), dense_batches(1))
    for cls in optim.LBFGS, optim.Adafactor:
        with pytest.raises(ValueError, match=cls.__name__):
            strategy.run(step, (model, [cls(model.parameters())], dense_batches(1)[0]))


def test_an_optimizer_of_ones_own_may_relate_its_parameters(coordinator):
    class Normalised(optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.1})

        def step(self):
            (group,) = self.param_groups
            norm = sum(weight.grad.square().sum() for weight in group["params"]).sqrt()
            for weight in group["params"]:
                weight.data -= group["lr"] * weight.grad / norm

    train_both(coordinator, with_optimizer(mlp, Normalised), dense_batches())


def test_a_scheduler_and_other_changes_reach_each_call_as_they_were(strategy, coordinator):
    def train(call, model, optimizers):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizers[0], 0.1, total_steps=10)
        for index, batch in enumerate(batches):
            model[0].requires_grad_(index != 2)
            call(step, (model, optimizers, batch))
            scheduler.step()

    batches, (plain, stored) = dense_batches(), twins(strategy, with_optimizer(mlp, optim.AdamW))
    train(lambda fn, args: fn(*args), *plain)
    train(coordinator.schedule, *stored)
    coordinator.join()
    assert_close(stored[0].state_dict(), plain[0].state_dict())


@pytest.mark.parametrize("combine", ["SequentialLR", "ChainedScheduler"])
def test_a_function_may_step_its_scheduler(strategy, coordinator, combine):
    def build():
        model, [optimizer] = with_optimizer(mlp, optim.SGD, lr=0.5)()
        parts = [optim.lr_scheduler.LinearLR(optimizer), optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]
        arguments = (optimizer, parts, [3]) if combine == "SequentialLR" else (parts,)
        return model, [optimizer], getattr(optim.lr_scheduler, combine)(*arguments)

    def fn(model, optimizers, scheduler, batch):
        loss = step(model, optimizers, batch)
        scheduler.step()
        return loss

    plain, stored = train_both(coordinator, build, batches := dense_batches(), fn)
    for batch in batches:
        assert stored[2].state_dict() == plain[2].state_dict()
        assert_close(strategy.run(fn, (*stored, batch)), fn(*plain, batch))


def test_several_updates_in_a_call_with_buffers_clipping_and_writes_by_hand(coordinator):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(5))

        def forward(self, x):
            self.centre = 0.5 * self.centre + 0.5 * x.mean(0)
            return x - self.centre

    def two_steps(model, optimizers, batch):
        for _ in range(2):
            optimizers[0].zero_grad()
            (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizers[0].step()
            model[2][0].weight.data.clamp_(-0.2, 0.2)
        return loss

    build = with_optimizer(lambda: nn.Sequential(Centred(), nn.BatchNorm1d(5), mlp()), optim.Adam)
    train_both(coordinator, build, dense_batches(), two_steps)


def test_the_coordinator_reads_and_writes_the_servers_values(strategy, coordinator):
    batches = dense_batches()
    (plain, plain_optimizers), (model, optimizers) = train_both(coordinator, with_optimizer(mlp, optim.Adam), batches)
    assert_close(model(batches[0][0]), plain(batches[0][0]))
    assert_close(copy.deepcopy(model).state_dict(), plain.state_dict())
    torch.save(model, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0].weight) is nn.Parameter

    other = mlp().state_dict()
    for each, [optimizer] in (plain, plain_optimizers), (model, optimizers):
        each.load_state_dict(other)
        each[0].bias.data.mul_(2)
        each.to("cpu")
        optimizer.state[each[0].weight]["exp_avg"].zero_()
        step(each, [optimizer], batches[0])
    assert_close(strategy.run(step, (model, optimizers, batches[1])), step(plain, plain_optimizers, batches[1]))
    assert_close(model.state_dict(), plain.state_dict())
    with pytest.raises(ValueError, match="before its first step"):
        model.double()
    optimizers[0].zero_grad()
    with pytest.raises(RuntimeError, match="no gradients on the coordinator"):
        optimizers[0].step()


def test_a_large_table_is_made_trained_and_saved_without_being_held(strategy, coordinator, monkeypatch):
    def build():
        layer = nn.Embedding(70_001, 64, sparse=True, padding_idx=3)
        nn.init.uniform_(
            layer.weight[-100:].detach() if type(layer.weight) is nn.Parameter else layer.weight.data[-100:]
        )
        layer.weight.data.mul_(0.5)
        return nn.Sequential(layer, nn.Flatten()), [optim.Adagrad(layer.parameters(), initial_accumulator_value=0.1)]

    monkeypatch.setattr(tables, "WHOLE_LIMIT", 17 << 20)
    plain, (model, [optimizer]) = train_both(coordinator, build, id_batches(rows=70_001))
    table, ids = model[0].weight, torch.tensor([70_000, 0, 3])
    assert {shard.server for shard in layout_of(table).shards} == {0, 1}
    assert_close(table[ids], plain[0][0].weight[ids])
    with pytest.raises(RuntimeError, match=r"strategy\.state_dict"):
        table.sum()

    with strategy.scope():
        other, [other_optimizer] = build()
    for source, target in (optimizer, other_optimizer), (model, other):
        state = strategy._state_of(source)
        assert any(isinstance(tensor, plain_data.Rows) for tensor in plain_data.encode(state)[1].values())
        strategy._load_state(target, state)
    batch = ids[None, :2], torch.tensor([1])
    strategy.run(step, (other, [other_optimizer], batch))
    step(*plain, batch)
    assert_close(strategy.state_dict(other), plain[0].state_dict())


def test_a_small_table_can_be_used_like_any_weight(coordinator):
    class Tied(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).sum(1) @ self.weight.T

    build = with_optimizer(lambda: Tied(20, 3, sparse=True), optim.SGD, lr=0.1)
    (plain, _), (model, _) = train_both(coordinator, build, id_batches())
    torch.save(model.state_dict(), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    model.load_state_dict({"weight": torch.ones(20, 3)})
    model.weight.data[2] = 5
    assert coordinator.strategy.run(model, (torch.tensor([[2]]),))[0, :3].tolist() == [15, 15, 75]
    with pytest.raises(IndexError, match="20 rows"):
        coordinator.strategy.run(model, (torch.tensor([[20]]),))


def test_variables_add_up_and_reads_can_be_cached(strategy, coordinator):
    with strategy.scope():
        count, weight = shoal.Variable(0), shoal.Variable([1.0, 2.0])

    def bump():
        count.assign_add(2).assign_sub(1)
        weight.assign(weight * 2)
        return int(count), weight.tolist()

    def read_twice():
        with shoal.cache_variable_reads():
            first = int(count)
            count.assign_add(1)
            return first, int(count)

    results = coordinator.fetch([coordinator.schedule(bump) for _ in range(3)])
    assert results == [(1, [2, 4]), (2, [4, 8]), (3, [8, 16])]
    assert (strategy.run(read_twice), int(count)) == ((3, 3), 4)
    with shoal.cache_variable_reads():
        assert count.read_value() == 4
        count.assign(10)
        assert count.read_value() == strategy.run(lambda: count + 0) == 4
    assert count.read_value() == strategy.run(lambda: count) == 10


def test_per_worker_datasets_and_the_style_of_tensorflow(strategy, coordinator):
    def numbers(context):
        return (torch.tensor([n, context.num_input_pipelines]) for n in itertools.count(context.input_pipeline_id))

    def fn(iterator):
        return strategy.reduce("sum", strategy.run(lambda batch: batch * 2, args=(next(iterator),))).tolist()

    iterator = iter(coordinator.create_per_worker_dataset(lambda: strategy.distribute_datasets_from_function(numbers)))
    assert coordinator.fetch([coordinator.schedule(fn, (iterator,)) for _ in range(3)]) == [[0, 2], [2, 2], [4, 2]]
    short = coordinator.create_per_worker_dataset([7])
    assert strategy.run(list, (short,)) == [7]
    iterator = iter(short)
    assert strategy.run(next, (iterator,)) == 7
    with pytest.raises(StopIteration, match="make it repeat"):
        strategy.run(next, (iterator,))
    with pytest.raises(RuntimeError, match="Pass it to schedule"):
        next(iterator)


def test_an_exception_has_its_traceback_and_cancels_what_is_queued(strategy, coordinator):
    class OwnError(Exception):
        pass

    def fail_when_told():
        while not go:
            pass
        raise OwnError("as planned")

    go, count = shoal.Variable(False), shoal.Variable(0)
    coordinator.schedule(fail_when_told)
    later = [coordinator.schedule(lambda: count.assign_add(1)) for _ in range(5)]
    assert not coordinator.done()
    go.assign(True)
    with pytest.raises(OwnError, match="Raised on worker 0") as caught:
        coordinator.join()
    assert "fail_when_told" in "".join(traceback.format_tb(caught.tb))
    for value in later:
        with pytest.raises(CancelledError):
            value.fetch()
    assert coordinator.done()
    assert coordinator.schedule(lambda: count.assign_add(1)).fetch() == 1


def test_a_change_that_would_stay_on_the_worker_is_refused(strategy):
    losses = []
    with pytest.raises(RuntimeError, match="`losses`"):
        strategy.run(lambda: losses.append(1))
    assert strategy.run(lambda: losses) == []
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"`model\.bias`"):
        strategy.run(lambda: setattr(model, "bias", nn.Parameter(torch.ones(2))))


def test_a_learning_rate_that_a_function_sets_by_hand_is_refused(strategy):
    optimizer = optim.SGD(mlp().parameters(), lr=0.5)
    with pytest.raises(RuntimeError, match=r"'lr' in `optimizer\.param_groups`"):
        strategy.run(lambda: optimizer.param_groups[0].update(lr=0.25))
    assert strategy.run(lambda: optimizer.param_groups[0]["lr"]) == 0.5


def test_mixed_precision_with_a_scaler(coordinator):
    def scaled_step(model, optimizers, scaler, batch):
        optimizers[0].zero_grad()
        with torch.autocast("cpu"):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizers[0])
        scaler.update()
        return loss

    build = with_optimizer(mlp, optim.Adam, fused=True)
    train_both(coordinator, lambda: (*build(), torch.GradScaler("cpu")), dense_batches(3), scaled_step)


@pytest.mark.slow
def test_a_compiled_step_with_a_table_and_a_variable(coordinator):
    def counted_step(*args):
        count.assign_add(1)
        return step(*args) + count * 0

    count = shoal.Variable(0)
    build = with_optimizer(lambda: nn.Sequential(nn.EmbeddingBag(20, 5, sparse=True), mlp()), optim.SGD, lr=0.1)
    train_both(coordinator, build, id_batches(3), torch.compile(counted_step, backend="aot_eager"))
    assert count == 6


def test_output_random_draws_and_no_grad_are_the_scripts(strategy, capsys):
    def draw():
        print("drawn")
        return torch.rand(()).item(), torch.is_grad_enabled()

    def draws():
        torch.manual_seed(3)
        with torch.no_grad():
            return strategy.run(draw), strategy.run(draw)

    first, second = draws()
    assert (first, second) == draws()
    assert first != second
    assert first[1] is False
    assert capsys.readouterr().out == "drawn\n" * 4


def test_the_queue_and_the_journal_are_bounded(strategy, coordinator, monkeypatch):
    monkeypatch.setattr(calls, "MOST_CALLS", 20)
    monkeypatch.setattr(journal, "_LONGEST", 30)
    driver, results = strategy._driver, []
    for number in range(100):
        results.append(coordinator.schedule(lambda: number))  # noqa: B023
        assert len(driver.calls.queue) <= 20
    assert coordinator.fetch(results) == list(range(100))
    assert len(driver._journal._era.entries) <= 30


def test_servers_drop_what_the_script_has_dropped(strategy, coordinator):
    def shards_left():
        strategy.run(int)
        return strategy._driver.home.servers.ask({shard.server: [("pull", {shard.key: None})]})

    model = train_both(coordinator, with_optimizer(mlp, optim.Adam), dense_batches(1))[1][0]
    shard = layout_of(model[0].weight).shards[0]
    assert shards_left()
    del model
    gc.collect()
    with pytest.raises(shoal.UnavailableError):
        shards_left()


def test_shards_are_balanced_by_size():
    planner = Planner(2, None)
    servers = [planner.place("", torch.empty(size)).shards[0].server for size in (100, 60, 30, 20, 5)]
    assert servers == [0, 1, 1, 1, 0]


PARTITIONERS = {
    "fixed_shards": shoal.FixedShardsPartitioner,
    "min_size": shoal.MinSizePartitioner,
    "max_size": shoal.MaxSizePartitioner,
}
CASES = json.loads((Path(__file__).parent / "conformance/partitioners.json").read_text())["cases"]


def without_warts(case):
    """The lengths of the shards, or None for an error, where TensorFlow's answer is a wart."""
    arguments, shape = case["args"], tuple(case["shape"])
    if 0 in (arguments.get("num_shards"), arguments.get("max_shards")):
        return None
    if shape == (0, 3):
        return [0]
    below_the_minimum = {  # TensorFlow rounds the number of shards up.
        (None, (257, 256), "float32"): [257],
        (25, (4,), "int64"): [4],
        (25, (7,), "float32"): [7],
        (16, (10,), "float32"): [5, 5],
        (64, (10, 4), "float16"): [10],
        (64, (10, 4), "float32"): [5, 5],
        (8, (20,), "int8"): [10, 10],
    }
    return below_the_minimum.get((arguments.get("min_shard_bytes"), shape, case["dtype"]), NotImplemented)


@pytest.mark.parametrize("case", CASES)
def test_partitioners_agree_with_tensorflow(case):
    def partition():
        partitioner = PARTITIONERS[case["partitioner"]](**case["args"])
        return partitioner, partitioner(case["shape"], dtype, case["axis"])

    dtype, rows = getattr(torch, case["dtype"]), without_warts(case)
    if rows is None or (rows is NotImplemented and "error" in case):
        with pytest.raises(ValueError, match=r"is not valid|out of range"):
            partition()
        return
    expected = case["result"] if rows is NotImplemented else {"partitions": [len(rows), 1, 1], "rows": rows}
    partitioner, partitions = partition()
    assert partitions == expected["partitions"][: len(case["shape"])]
    if expected["rows"] is not None:
        shards = Planner(2, partitioner).place("", torch.empty(case["shape"], dtype=dtype)).shards
        assert [shard.stop - shard.start for shard in shards] == expected["rows"]
