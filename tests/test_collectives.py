"""`all_reduce` and `all_gather` over sizes, dtypes, numbers of replicas and ways to reduce."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import on_each, replica_id
from setups import CLUSTERS, GLOO_3, GLOO_TO_ONE_2, HIERARCHICAL_5, MIRRORED_1, MIRRORED_2, MIRRORED_3

import shoal
from shoal.collectives.group import _packs
from shoal.collectives.shared_memory import PIECE
from shoal.testing import strategies

GROUPS = [MIRRORED_1, MIRRORED_2, MIRRORED_3, HIERARCHICAL_5, GLOO_3, GLOO_TO_ONE_2, *CLUSTERS]
DTYPES = st.sampled_from(
    [
        torch.float32,
        torch.float64,
        torch.bfloat16,
        torch.float16,
        torch.complex64,
        torch.int64,
        torch.int16,
        torch.uint8,
        torch.bool,
    ]
)
LENGTHS = st.one_of(
    st.integers(0, 9), st.integers(4000, 40_000), st.sampled_from([PIECE // 8 + 1, PIECE // 4, PIECE - 1])
)


def values(rank, length, dtype):
    """Whole numbers that are small enough to be added exactly, in a matrix that is not contiguous."""
    numbers = torch.randint(
        2 if dtype is torch.bool else 20, (2, length), generator=torch.Generator().manual_seed(rank)
    )
    return numbers.to(dtype).T


@strategies(GROUPS)
@given(length=LENGTHS, dtype=DTYPES, op=st.sampled_from(["sum", "mean"]), is_vector=st.booleans())
def test_all_reduce(strategy, length, dtype, op, is_vector):
    def mine(rank):
        return values(rank, length, dtype).contiguous()[:, 0] if is_vector else values(rank, length, dtype)

    def step():
        given = mine(replica_id())
        return shoal.get_replica_context().all_reduce(op, given), torch.equal(given, mine(replica_id()))

    stacked = torch.stack([mine(rank) for rank in range(strategy.num_replicas_in_sync)])
    if op == "mean":
        expected = (stacked if dtype.is_floating_point or dtype.is_complex else stacked.double()).mean(0)
    else:
        expected = stacked.sum(0, dtype=torch.int64 if dtype is torch.bool else dtype)
    results = on_each(strategy, step)
    torch.testing.assert_close(results[0][0], expected, **({"rtol": 0.02, "atol": 0} if dtype.itemsize == 2 else {}))
    assert all(torch.equal(result, results[0][0]) and is_untouched for result, is_untouched in results)


@strategies(GROUPS)
@given(lengths=st.lists(LENGTHS, min_size=5, max_size=5), dtype=DTYPES)
def test_all_gather(strategy, lengths, dtype):
    expected = torch.cat([values(rank, lengths[rank], dtype) for rank in range(strategy.num_replicas_in_sync)])

    def step():
        return shoal.get_replica_context().all_gather(values(replica_id(), lengths[replica_id()], dtype))

    assert all(torch.equal(result, expected) for result in on_each(strategy, step))


@strategies(GROUPS)
@given(lengths=st.lists(st.integers(0, 50_000), min_size=5, max_size=5))
def test_notes_of_any_length(strategy, lengths):
    notes = [bytes([rank]) * lengths[rank] for rank in range(strategy.num_replicas_in_sync)]
    assert all(on_each(strategy, lambda: shoal.get_replica_context().group.meet("test", notes[replica_id()]) == notes))


def test_nests_and_shares(three):
    def step(x):
        replica = shoal.get_replica_context()
        return (
            replica.all_reduce("mean", {"mean": x.mean(), "none": None}),
            replica.all_reduce("SUM", len(x)),
            replica.all_gather([x]),
        )

    for size in (7, 2):
        (batch,) = three.distribute_dataset([torch.arange(float(size))])
        means, count, (gathered,) = on_each(three, step, batch)[0]
        assert means == {"mean": pytest.approx((size - 1) / 2), "none": None}
        assert count == size
        assert gathered.tolist() == list(range(size))


@pytest.mark.parametrize(("count", "expected"), [(0, [1] * 6), (1, [6]), (2, [3, 3]), (3, [2, 2, 2]), (9, [1] * 6)])
def test_num_packs(count, expected):
    assert [len(pack) for pack in _packs([torch.ones(10)] * 6, count)] == expected


def test_each_way_takes_the_routes_that_its_name_says():
    assert shoal.SharedMemoryAllReduce().rounds(4) is None
    assert shoal.ReductionToOneDevice().rounds(4) == [[(1, 0), (2, 0), (3, 0)]]
    assert shoal.HierarchicalCopyAllReduce().rounds(4) == [[(1, 0), (3, 2)], [(2, 0)]]


@pytest.mark.parametrize(("strategy", "engine"), [(MIRRORED_2, "SharedMemoryGroup"), (GLOO_3, "TorchDistributedGroup")])
def test_engines(strategy, engine):
    assert set(on_each(strategy, lambda: type(shoal.get_replica_context().group).__name__)) == {engine}
