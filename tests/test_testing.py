"""Choosing combinations, modes, and `assert_same_training`."""

import re
from pathlib import Path

import pytest
import torch
from plain import batches, loss_of, mlp, on_each, replica_id
from torch import nn

import shoal
from shoal import testing
from shoal.testing import Combination, assert_same_training, combinations, strategies

TWO = "mirrored_strategy_with_two_cpus"


def ids(chosen):
    return list(map(repr, chosen))


def test_names_lists_and_combinations_mix():
    own = Combination("own", shoal.get_strategy)
    chosen = combinations(" Default_Strategy, one_device_strategy", [own, testing.one_device_strategy])
    assert ids(chosen) == ["default_strategy", "one_device_strategy", "own"]
    assert ids(combinations(own, mode=testing.graph_and_eager_modes)) == ["own-compile", "own"]
    assert ids(combinations("all_strategies")) == ids(testing.all_strategies)
    assert {TWO, f"{TWO}-compile"} < set(ids(testing.all_strategy_combinations_minus_default()))
    assert testing.set_virtual_cpus_to_at_least(2) == ["cpu:0", "cpu:1"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: strategies("mirored_strategy_with_2_cpus"), ValueError, f"Did you mean '{TWO}'"),
        (lambda: testing.all_stratagies, AttributeError, "Did you mean 'all_strategies'"),
        (lambda: strategies(TWO, mode="compiled"), ValueError, "no mode named 'compiled'. Did you mean 'compile'"),
        (lambda: strategies([]), ValueError, "no test would run"),
        (lambda: strategies(print), TypeError, r"Write @strategies\('all_strategies'\)"),
        (lambda: Combination("own", shoal.get_strategy()), TypeError, "needs a function"),
        (lambda: testing.set_virtual_cpus_to_at_least(0), ValueError, "at least 1"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@strategies("one_device_strategy", combinations(TWO, marks=pytest.mark.slow), mode=["compile", "eager"])
def test_mode(strategy, mode):
    def step(x):
        return x + 1 if torch.compiler.is_compiling() else x

    assert on_each(strategy, step, torch.zeros(())) == [int(mode == "compile")] * strategy.num_replicas_in_sync


@strategies("one_device_strategy_on_worker_1", marks=pytest.mark.slow)
def test_on_worker_1(strategy):
    assert (shoal.TFConfigClusterResolver().task().name, strategy.num_replicas_in_sync) == ("worker 1", 1)


def test_every_combination_is_documented():
    page = (Path(__file__).parents[1] / "docs" / "testing.md").read_text()
    spelt_out = re.findall(r"`@?(\w+)", page)
    endings = tuple(re.findall(r"`…(\w+)`", page))
    assert [name for name in testing.__all__ if name not in spelt_out and not name.endswith(endings)] == []


def build():
    model = shoal.get_strategy().shard(mlp())
    return model, torch.optim.Adam(model.parameters())


def step(model, optimizer, batch, loss_of=loss_of):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()
    return loss


@strategies(testing.all_strategy_combinations(), "mesh_strategies", marks=pytest.mark.slow)
def test_same_training(strategy):
    loader = torch.utils.data.DataLoader(list(zip(*batches([9])[0], strict=True)), batch_size=4, shuffle=True)
    assert_same_training(strategy, build, step, loader)


@strategies(TWO)
def test_first_step_and_parameter_that_differ(strategy):
    def counts_examples(model, optimizer, batch):
        def loss(model, batch):
            is_late = len(optimizer.state) and optimizer.state[model[4].bias]["step"] >= 2
            return loss_of(model, batch) + (model[2].bias.sum() / len(batch[0]) if is_late else 0)

        return step(model, optimizer, batch, loss)

    assert_same_training(strategy, build, counts_examples, batches([6, 7]))
    with pytest.raises(AssertionError, match=r"(?s)After step 3 of 4, `model.2.bias` differs.*Greatest.*, loss"):
        assert_same_training(strategy, build, counts_examples, batches([6, 7, 8, 9]))


@strategies(TWO)
def test_what_assert_same_training_explains(strategy):
    def with_dropout():
        model = nn.Sequential(nn.Dropout(), mlp())
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    with pytest.raises(AssertionError, match="its own dropout masks"):
        assert_same_training(strategy, with_dropout, step, batches())
    with pytest.raises(AssertionError, match="After step 1 of 5, `loss` differs"):
        assert_same_training(strategy, mlp, lambda model, batch: torch.tensor(float(replica_id())), batches())
    with pytest.raises(ValueError, match="batches is empty"):
        assert_same_training(strategy, build, step, [])
    with pytest.raises(TypeError, match="nothing has a state_dict"):
        assert_same_training(strategy, lambda: None, step, batches())
