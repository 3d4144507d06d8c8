"""Contexts, variables, `merge_call` and metrics."""

import copy
import io

import pytest
import torch
from plain import assert_like_plain, batches, loss_of, mlp, on_each, replica_id, train
from setups import CENTRAL_2, CLUSTERS, LOCAL, SUMMING_2, slow
from torch import nn

import shoal
from shoal.testing import strategies


def where_am_i():
    return shoal.has_strategy(), shoal.in_cross_replica_context(), shoal.get_replica_context() is not None


def test_contexts(two):
    def step():
        merged = shoal.get_replica_context().merge_call(lambda strategy: (strategy is two, *where_am_i()))
        return shoal.get_strategy() is two, where_am_i(), merged

    assert where_am_i() == (False, False, True)
    with two.scope(), two.scope():
        assert where_am_i() == (True, True, False)
        assert shoal.get_strategy() is two
    assert on_each(two, step) == [(True, (True, False, True), (True, True, True, False))] * 2
    assert shoal.get_replica_context().all_reduce("sum", torch.tensor(2)) == 2


def test_calls_in_the_wrong_context(two, three):
    with three.scope():
        foreign = shoal.Variable(1.0, name="foreign")
    for call, error, message in [
        (lambda: two.run(lambda: two.run(print)), RuntimeError, "cannot be called inside a step"),
        (lambda: two.run(lambda: two.reduce("sum", 1)), RuntimeError, r"get_replica_context\(\).all_reduce"),
        (lambda: two.run(lambda: two.gather(1)), RuntimeError, r"get_replica_context\(\).all_gather"),
        (lambda: two.run(lambda: shoal.Variable(1.0)), RuntimeError, r"Create it in strategy.scope\(\)"),
        (lambda: two.run(foreign.assign_add, args=(1,)), ValueError, r"foreign belongs to Mirr.*'cpu:2'"),
        (lambda: two.update(foreign, torch.Tensor.zero_), ValueError, "foreign belongs to"),
        (lambda: two.run(print, args=torch.ones(2)), TypeError, r"args=\(value,\)"),
        (lambda: two.reduce("max", 1), ValueError, "'sum', 'mean'"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with three.scope(), pytest.raises(RuntimeError, match="Leave that strategy's scope"):
        two.run(print)
    assert foreign == 1


@strategies(LOCAL, CLUSTERS)
def test_merge_call(strategy):
    log, count = [], strategy.num_replicas_in_sync
    with strategy.scope():
        total, seen = shoal.Variable(0.0), shoal.Variable(0, synchronization="on_read", aggregation="sum")

    def merge(strategy, op, value):
        log.append(int(seen))
        strategy.update(total, lambda copy, delta: copy.assign_add(delta), args=(strategy.reduce(op, value),))
        return strategy.distribute_values_from_function(lambda context: 10 * context.replica_id_in_sync_group)

    def step():
        seen.assign_add(1)
        part = shoal.get_replica_context().merge_call(merge, args=("sum", torch.tensor(1.0 + replica_id())))
        return part, total.item(), len(log)

    own = on_each(strategy, replica_id)
    for calls in (1, 2):
        assert on_each(strategy, step) == [(10 * rank, calls * count * (count + 1) / 2, calls) for rank in own]
    assert log == [count, 2 * count]


@strategies(LOCAL, CLUSTERS)
def test_optimizer_steps_in_a_merge_call(strategy):
    def script(runner):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())

        def step(batch):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            if isinstance(runner, shoal.Strategy):
                shoal.get_replica_context().merge_call(lambda _: optimizer.step())
            else:
                optimizer.step()
            return loss_of(model, batch)

        return train(runner, step, batches()), model, optimizer

    assert_like_plain(strategy, script)


def test_merge_call_that_fails(two):
    with pytest.raises(ZeroDivisionError):
        two.run(lambda: shoal.get_replica_context().merge_call(lambda _: 1 / 0))
    with pytest.raises(shoal.MismatchError, match=r"replica 1 reached merge_call"):
        two.run(lambda: replica_id() and shoal.get_replica_context().merge_call(print))
    assert on_each(two, replica_id) == [0, 1]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = shoal.Variable([1.0, 2.0])
        self.examples = shoal.Variable(0, synchronization="on_read", aggregation="sum")
        self.average = shoal.Variable(0.0, synchronization="on_read", aggregation="mean")
        self.latest = shoal.Variable(0.0, aggregation="mean", trainable=False)

    def forward(self, x):
        self.examples += len(x)
        self.average.assign_add(x.mean())
        self.latest.assign(x.mean())
        return (x[:, None] * self.scale).mean()


@strategies(LOCAL, CLUSTERS)
def test_variables_in_a_module(strategy):
    with strategy.scope():
        model = Counting()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    data = [torch.arange(6.0), torch.arange(5.0), torch.tensor([7.0])]
    train(strategy, lambda x: (optimizer.zero_grad(), model(x).backward(), optimizer.step())[-1], data)
    expected = {"scale": torch.tensor([-4.75, -3.75]), "examples": 12, "average": 11.5, "latest": 7.0}
    expected = {name: torch.as_tensor(value) for name, value in expected.items()}
    torch.testing.assert_close(strategy.state_dict(model), expected)

    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert type(twin.examples) is type(model.examples)
        torch.testing.assert_close(twin.state_dict(), expected)
    model.load_state_dict({**expected, "examples": torch.tensor(100)})
    train(strategy, model.double(), data[:1])
    assert model.examples.read_value() == 106


def test_variable_made_outside_is_adopted(two):
    count = shoal.Variable(5, synchronization="on_read", aggregation="sum")
    two.run(count.assign_add, args=(1,))
    assert count == 7
    assert two.reduce("sum", count) == 7


def test_failed_step_leaves_an_on_read_variable_alone(two):
    count = shoal.Variable(5, synchronization="on_read", aggregation="sum")
    with pytest.raises(ZeroDivisionError):
        two.run(lambda: count.assign_add(1) and 1 // replica_id())
    assert count == 5


def test_asking_what_a_value_is(two, three):
    with two.scope():
        written, read = shoal.Variable(1.0), shoal.Variable(1.0, synchronization="on_read", aggregation="sum")
        layer = nn.Linear(1, 1)
    mirrored, per_replica, (first, second) = (
        shoal.Mirrored([1, 1]),
        shoal.PerReplica([1, 2]),
        two.local_results(written),
    )
    things = written, read, mirrored, per_replica, first, 1
    assert [shoal.is_distributed_variable(thing) for thing in things] == [True, True, False, False, False, False]
    assert [shoal.is_mirrored(thing) for thing in things] == [True, False, True, False, False, False]
    assert [shoal.is_sync_on_read(thing) for thing in things] == [False, True, False, False, False, False]
    assert shoal.value_container(first) is shoal.value_container(written) is written
    assert shoal.regroup([first, second]) is shoal.regroup([written, written], always_wrap=True) is written
    with pytest.raises(ValueError, match="components of one variable, in the order"):
        shoal.regroup([second, first])

    assert shoal.select_replica_mirrored(1, [mirrored, written]) == [1, written]
    for thing in (read, per_replica):
        with pytest.raises(TypeError, match="may differ between replicas"):
            shoal.assert_mirrored({"nested": thing})
    for rank in (-1, 2):
        with pytest.raises(ValueError, match=f"replica_id is {rank}"):
            shoal.select_replica(rank, per_replica)

    shoal.validate_colocate(layer.weight, two)
    shoal.validate_colocate_distributed_variable(written, two)
    for check, value, strategy in [
        (shoal.validate_colocate, written, three),
        (shoal.validate_colocate, layer.weight, three),
        (shoal.validate_colocate_distributed_variable, layer.weight, two),
    ]:
        with pytest.raises(ValueError, match=r"not created under|not a distributed variable"):
            check(value, strategy)


def test_update(two):
    with two.scope():
        read = shoal.Variable(1.0, synchronization="on_read", aggregation="sum")
        written = shoal.Variable(1.0)
    assert two.update(written, shoal.Variable.assign_add, args=(shoal.Mirrored([2, 2]),)) is written
    assert on_each(two, lambda: written.item()) == [3, 3]
    assert shoal.is_mirrored(two.update(read, lambda copy: copy.mul_(3) + 0))
    assert two.update(read, lambda copy: copy.item(), group=False) == (3, 3)
    assert read == 6
    with pytest.raises(TypeError, match="may differ"):
        two.update(written, shoal.Variable.assign, args=(shoal.PerReplica([1, 2]),))


@strategies(SUMMING_2)
def test_loss_reduction(strategy):
    assert shoal.get_loss_reduction() is shoal.ReduceOp.MEAN
    assert on_each(strategy, shoal.get_loss_reduction) == [shoal.ReduceOp.SUM] * 2


@pytest.mark.parametrize("central", [CENTRAL_2])
def test_cache_variable_reads(central, two):
    with central.scope():
        stored = shoal.Variable(1.0, aggregation="sum")
    with two.scope():
        mirrored = shoal.Variable(1.0)
    with shoal.cache_variable_reads():
        assert stored + mirrored == 2
        with pytest.raises(RuntimeError, match="cannot be nested"), shoal.cache_variable_reads():
            pass
        stored.assign(5.0)
        mirrored.assign(5.0)
        assert (stored.read_value(), mirrored.read_value()) == (1, 5)
        assert on_each(central, lambda: stored.assign_add(1) * 2) == [2, 2]
    assert stored.read_value() == 7


def metrics():
    import torchmetrics

    return (
        torchmetrics.MetricCollection(
            {
                "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
                "recall": torchmetrics.Recall("multiclass", num_classes=3, average="macro"),
                "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
            }
        ),
        torchmetrics.PearsonCorrCoef(),
        torchmetrics.MeanMetric(),
        torchmetrics.MaxMetric(),
    )


@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:No negative samples", "ignore:The variance")
@strategies(LOCAL, slow(CLUSTERS))
def test_torchmetrics(strategy):
    def script(strategy):
        model, (collection, correlation, mean, maximum), computed = mlp(), metrics(), []

        def step(batch):
            scores = model(batch[0]).detach().softmax(1)
            correlation.update(scores[:, 0].float(), batch[0][:, 0].float())
            mean.update(loss_of(model, batch).detach())
            maximum.update(scores.max())
            return collection(scores, batch[1])["accuracy"]

        for data in (batches(), batches([9, 4])):
            computed.append(train(strategy, step, data))
            for metric in (collection, correlation, mean, maximum):
                computed.append(metric.compute())
                metric.reset()
        return computed

    assert_like_plain(strategy, script)


def test_metric_that_a_step_holds_in_another_way(two):
    import torchmetrics

    metric, made = torchmetrics.SumMetric(), {}
    (batch,) = two.distribute_dataset([torch.arange(5.0)])
    two.run(metric.update, args=(batch,))
    assert metric.compute() == 10
    with pytest.raises(shoal.MismatchError, match="Create optimizers and metrics outside"):
        two.run(lambda x: made.setdefault("sum", torchmetrics.SumMetric()).update(x), args=(batch,))
