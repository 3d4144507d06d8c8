"""Splitting input, and putting results together again."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from plain import on_each, replica_id
from setups import CLUSTERS, LOCAL
from torch.utils.data import DataLoader

import shoal
from shoal.testing import strategies

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Example:
    features: torch.Tensor
    texts: list


class Encoding(collections.UserDict):
    """Like a tokenizer's output."""


@strategies(LOCAL, CLUSTERS)
def test_every_kind_of_nest(strategy):
    rows = torch.arange(10.0).view(5, 2)
    batch = {
        "example": Example(rows, list("abcde")),
        "pair": Pair(np.arange(5), ("v", "w", "x", "y", "z")),
        "encoding": Encoding(ids=rows.long(), ragged=[[1], [2, 3], [], [4], [5]]),
        "nothing": None,
        "records": [{"id": index} for index in range(5)],
        "captions": ["a", None, None, None, "e"],
        "sparse": rows.to_sparse(),
    }

    def step(batch):
        assert (type(batch["example"]), type(batch["pair"]), type(batch["encoding"])) == (Example, Pair, Encoding)
        assert type(batch["pair"].first) is np.ndarray
        assert [record["id"] for record in batch["records"]] == batch["pair"].first.tolist()
        assert len(batch["captions"]) == len(batch["records"])
        assert torch.equal(batch["sparse"].to_dense(), batch["example"].features)
        assert len(batch["encoding"]["ragged"]) == len(batch["example"].texts) == len(batch["example"].features)
        return batch["example"], batch["pair"], batch["encoding"]["ids"], batch["nothing"]

    (distributed,) = strategy.distribute_dataset([batch])
    example, pair, ids, nothing = strategy.gather(strategy.run(step, args=(distributed,)))
    assert (example.texts, pair.second, nothing) == (list("abcde"), tuple("vwxyz"), None)
    assert torch.equal(example.features, rows)
    assert torch.equal(ids, rows.long())
    assert pair.first.tolist() == list(range(5))


@strategies(LOCAL, CLUSTERS)
def test_loader_keeps_its_length_workers_and_order(strategy):
    def epochs(wrap, use):
        torch.manual_seed(0)
        dataset = wrap(DataLoader(torch.arange(10), batch_size=3, shuffle=True, num_workers=1))
        return len(dataset), [[use(batch).tolist() for batch in dataset] for _ in range(2)]

    def with_dropout(batch):
        return strategy.gather(strategy.run(lambda ids: ids + 0 * torch.randint(9, ids.shape), args=(batch,)))

    assert epochs(strategy.distribute_dataset, with_dropout) == epochs(lambda loader: loader, lambda batch: batch)


def test_idle_replicas_add_nothing_to_results(three):
    def step(x):
        return {"sum": x.sum(), "count": len(x), "rows": x.view(len(x), -1), "list": x.tolist()}

    (batch,) = three.distribute_dataset([torch.tensor([3.0, 5.0])])
    result = three.run(step, args=(batch,))
    assert three.reduce("sum", {"sum": result["sum"], "count": result["count"]}) == {"sum": 8, "count": 2}
    assert three.reduce("mean", result["sum"]) == three.reduce("mean", result["rows"], axis=0) == 4
    assert three.gather(result["list"]) == three.gather(result["rows"]).flatten().tolist() == [3, 5]
    idle = three.local_results(result)[2]
    assert (idle["sum"], idle["count"], len(idle["rows"]), idle["list"]) == (0, 0, 0, [])


def test_results_keep_their_shares_and_can_be_passed_on(two):
    first, second = two.distribute_dataset([torch.arange(3.0), torch.arange(4.0)])
    doubled = two.run(lambda x: 2 * x, args=(first,))
    two.run(torch.mean, args=(second,))
    assert two.reduce("mean", two.run(torch.mean, args=(doubled,))) == 2


def test_datasets_from_a_function(three):
    def make(context):
        assert (context.num_input_pipelines, context.input_pipeline_id) == (1, 0)
        with pytest.raises(ValueError, match="7 cannot be divided evenly between 3"):
            context.get_per_replica_batch_size(7)
        return DataLoader(torch.arange(9.0), context.get_per_replica_batch_size(6))

    dataset = three.distribute_datasets_from_function(make)
    assert len(dataset) == 2
    assert [[x.tolist() for x in three.local_results(batch)] for batch in dataset] == [
        [[0, 1], [2, 3], [4, 5]],
        [[6, 7], [8], []],
    ]
    assert [three.reduce("mean", three.run(torch.mean, args=(batch,))) for batch in dataset] == [2.5, 7]


@strategies(LOCAL, CLUSTERS)
def test_values_from_a_function(strategy):
    count = strategy.num_replicas_in_sync
    values = strategy.distribute_values_from_function(lambda c: (c.replica_id_in_sync_group, c.num_replicas_in_sync))
    assert on_each(strategy, lambda pair: pair, values) == [(rank, count) for rank in on_each(strategy, replica_id)]
    assert strategy.reduce("sum", values) == (sum(range(count)), count * count)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"x": torch.ones(4), "y": ["a", "b"]}, ValueError, r"batch\['x'\] has 4, batch\['y'\] has 2"),
        ((torch.ones(4), object()), TypeError, r"batch\[1\] is a object"),
        (3, ValueError, "no tensor, array or list"),
    ],
)
def test_batch_that_cannot_be_split(two, batch, error, message):
    with pytest.raises(error, match=message):
        list(two.distribute_dataset([batch]))


def test_generator_cannot_give_a_second_epoch(two):
    dataset = two.distribute_dataset(torch.ones(2) for _ in range(2))
    assert len(list(dataset)) == 2
    with pytest.raises(RuntimeError, match="iterated only once"):
        list(dataset)


def test_batches_that_are_split_in_different_proportions(two):
    even, odd, double = two.distribute_dataset([torch.ones(4), torch.ones(3), torch.ones(8)])
    assert on_each(two, lambda *batches: sum(map(len, batches)), even, double) == [6, 6]
    with pytest.raises(ValueError, match=r"\[\(2, 1\), \(2, 2\)\].*drop_last"):
        two.run(print, args=(even, odd))


def test_distributed_value_used_as_a_tensor(two, three):
    (batch,) = two.distribute_dataset([torch.ones(4)])
    for misuse in (lambda: two.run(lambda: torch.relu(batch)), lambda: batch + 1, lambda: float(batch)):
        with pytest.raises(TypeError, match=r"pass it in the args of strategy\.run"):
            misuse()
    with pytest.raises(ValueError, match="parts for 2 replicas"):
        three.run(len, args=(batch,))
    assert isinstance(batch, shoal.PerReplica)
