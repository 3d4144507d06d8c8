"""What a checkpoint holds, and that a job goes on from it as if undisturbed."""

import copy
import dataclasses
import random
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import Plain, assert_alike_everywhere, assert_same, batches, loss_of, mlp, train, training_step
from setups import CENTRAL_2, CONTRACT, MIRRORED_3, ONE_DEVICE, TWO_HOSTS_2X2
from torch import nn

import shoal
from shoal.checkpoint import schedule, tensor_files
from shoal.plain_data import Rows
from shoal.testing import strategies

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture
def one():
    return shoal.get_strategy()


def job(strategy, seed):
    torch.manual_seed(seed)
    with strategy.scope():
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}


def round_trip(strategy, directory, saved, fresh):
    shoal.Checkpoint(strategy, directory, it=saved).save(1)
    assert shoal.Checkpoint(strategy, directory, it=fresh).restore() == 1
    return fresh


@strategies(CONTRACT)
def test_a_resumed_job_is_bit_identical(strategy, tmp_path):
    def carry_on(objects):
        def noisy_loss(model, batch):
            return loss_of(model, (torch.dropout(batch[0], 0.5, True) * random.random() + np.random.rand(), batch[1]))

        for batch in batches():
            train(strategy, training_step(objects["model"], objects["optimizer"], noisy_loss), [batch])
            objects["scheduler"].step()
        return [objects["model"], objects["optimizer"], torch.rand(2), random.random(), np.random.rand()]

    first = job(strategy, 0)
    carry_on(first)
    shoal.Checkpoint(strategy, tmp_path, **first).save(5)
    expected = carry_on(first)
    second = job(strategy, 1)
    assert shoal.Checkpoint(strategy, tmp_path, **second).restore() == 5
    assert_same(carry_on(second), expected, **EXACT)
    assert_alike_everywhere(strategy, second["model"])


@pytest.mark.parametrize(("before", "after"), [(MIRRORED_3, ONE_DEVICE), (ONE_DEVICE, CENTRAL_2)])
def test_it_moves_between_strategies(before, after, tmp_path):
    reference = job(shoal.get_strategy(), 0)
    train(Plain(), training_step(reference["model"], reference["optimizer"]), batches() * 2)
    for seed, strategy in enumerate((before, after)):
        objects = job(strategy, seed)
        with shoal.Checkpoint(strategy, tmp_path, **objects) as checkpoint:
            checkpoint.restore()
            train(strategy, training_step(objects["model"], objects["optimizer"]), batches())
            checkpoint.save(seed)
    assert_same([objects["model"], objects["optimizer"]], [reference["model"], reference["optimizer"]])


@strategies(MIRRORED_3, TWO_HOSTS_2X2)
@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("restores_in", ["a new model", "the same model"])
def test_a_save_during_accumulation_keeps_the_gradients(strategy, defers, restores_in, tmp_path):
    def accumulate(strategy, model, data, defers=False):
        def step(batch):
            with shoal.no_sync() if defers else torch.enable_grad():
                (loss := loss_of(model, batch)).backward()
            return loss

        train(strategy, step, data)
        return [weight.grad for weight in model.parameters()]

    model, data = mlp(), batches()
    expected = accumulate(Plain(), copy.deepcopy(model), data)
    accumulate(strategy, model, data[:2], defers)
    shoal.Checkpoint(strategy, tmp_path, model=model).save(2)
    if restores_in == "a new model":
        assert_same(accumulate(strategy, model, data[2:]), expected)
        model = mlp()
    else:
        accumulate(strategy, model, data[:1], defers)
    shoal.Checkpoint(strategy, tmp_path, model=model).restore()
    assert_same(accumulate(strategy, model, data[2:]), expected)


def test_sparse_absent_and_unowned_gradients(one, tmp_path):
    def build():
        table, loose, unused = nn.Embedding(9, 2, sparse=True), nn.Parameter(torch.ones(2)), nn.Linear(1, 1)
        return table, loose, unused, {"nets": [table, unused], "optimizer": torch.optim.SGD([loose])}

    table, loose, _, objects = build()
    (table(torch.tensor([1, 1, 4])) * loose).sum().backward()
    shoal.Checkpoint(one, tmp_path, **objects).save(1)
    new_table, new_loose, unused, objects = build()
    unused(torch.ones(1)).backward()
    shoal.Checkpoint(one, tmp_path, **objects).restore()
    assert_same([new_table.weight.grad, new_loose.grad], [table.weight.grad, loose.grad], **EXACT)
    assert unused.weight.grad is None


def test_the_state_is_that_at_the_call(two, tmp_path):
    objects = job(two, 0)
    step, checkpoint = training_step(objects["model"], objects["optimizer"]), shoal.Checkpoint(two, tmp_path, **objects)
    train(two, step, batches())
    expected = [two.state_dict(objects[name]) for name in ("model", "optimizer")]
    checkpoint.save(1)
    train(two, step, batches())
    checkpoint.restore()
    assert_same([objects["model"].state_dict(), objects["optimizer"].state_dict()], expected, **EXACT)
    assert_alike_everywhere(two, objects["model"])


def test_a_save_leaves_the_one_before_alone_as_the_state_grows_and_shrinks(one, tmp_path):
    checkpoint, sizes = shoal.Checkpoint(one, tmp_path, None, state=(state := {})), [100_000, 3, 0, 200_000, 200_000]
    for step, size in enumerate(sizes):
        state["values"] = torch.full([size], step)
        with torch.inference_mode(step == 0):
            checkpoint.save(step)
    for step, size in enumerate(sizes):
        checkpoint.restore(step)
        assert torch.equal(state["values"], torch.full([size], step))


def test_variables_move_between_replica_counts(two, three, tmp_path):
    def variables(strategy):
        with strategy.scope():
            seen = shoal.Variable(0, synchronization="on_read", aggregation="sum")
            return {"seen": seen, "steps": shoal.Variable(0.0, aggregation="mean"), "plain": torch.zeros(2)}

    def count(strategy, seen, steps, plain):
        def step():
            seen.assign_add(5)
            steps.assign_add(1.0)
            plain.add_(1)

        strategy.run(step)

    count(two, **(saved := variables(two)))
    shoal.Checkpoint(two, tmp_path, **saved).save(1)
    shoal.Checkpoint(three, tmp_path, **(restored := variables(three))).restore()
    count(three, **restored)
    assert {name: value.tolist() for name, value in restored.items()} == {"seen": 25, "steps": 2, "plain": [2, 2]}


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    best: float = float("inf")


def test_containers_and_generators_are_restored_in_place(one, tmp_path):
    def build(seed):
        generators = torch.Generator().manual_seed(seed), random.Random(seed), np.random.default_rng(seed)
        weights = [torch.randn(2, requires_grad=True)]
        return {"rngs": generators, "net": nn.Linear(2, 2), "weights": weights, "progress": Progress(seed), seed: "x"}

    saved, fresh = build(1), build(2)
    net, weight = fresh["net"], fresh["weights"][0]
    round_trip(one, tmp_path, saved, fresh)
    assert (fresh["net"], fresh["progress"], fresh[1], 2 in fresh) == (net, Progress(1), "x", False)
    assert_same([net, weight], [saved["net"], saved["weights"][0]], **EXACT)
    draws = [(torch.rand(1, generator=a).item(), b.random(), c.random()) for a, b, c in (saved["rngs"], fresh["rngs"])]
    assert draws[0] == draws[1]
    assert round_trip(one, tmp_path / "list", [1, (2, 3)], [0]) == [1, (2, 3)]
    assert round_trip(one, tmp_path / "dataclass", Progress(3, 0.5), Progress()) == Progress(3, 0.5)
    assert round_trip(one, tmp_path / "counter", Counter(a=2), Counter(a=5, b=1)) == Counter(a=2)


KEYS = st.text(max_size=3) | st.integers()
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, PLAIN, max_size=3))
def test_plain_data_comes_back_equal(tmp_path_factory, data):
    assert round_trip(shoal.get_strategy(), tmp_path_factory.mktemp("plain"), data, {"stale": 1}) == data


def test_every_kind_of_tensor_comes_back_equal(one, tmp_path):
    grid = torch.arange(40_000.0).reshape(200, 200)
    tensors = {str(dtype): (grid[:3, :3] % 7).to(dtype) for dtype in [*tensor_files._CODES, torch.complex128]}
    tensors |= {"large": grid, "transposed": grid.T, "strided": grid[::3, 5], "expanded": grid[0].expand(2, 200)}
    tensors |= {"scalar": grid[1, 1], "empty": grid[:0], "conjugate": torch.tensor([1 + 2j]).conj()}
    restored = round_trip(one, tmp_path, tensors, {})
    torch.testing.assert_close(restored, tensors, **EXACT)
    with shoal.Checkpoint(one, tmp_path).reading() as stored:
        in_library = safetensors.torch.load_file(f"{stored.path}/it.safetensors")
    in_library["torch.complex128"] = in_library["torch.complex128"].view(torch.complex128).squeeze(-1)
    torch.testing.assert_close(in_library, tensors, **EXACT)


def test_the_weights_load_in_plain_pytorch(two, tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
        model[2].weight = model[0].weight
        return model

    with shoal.Checkpoint(two, tmp_path, model=(saved := tied())) as checkpoint:
        checkpoint.save(7)
    (plain := tied()).load_state_dict(safetensors.torch.load_file(tmp_path / "000001-step-7/model.safetensors"))
    assert_same(plain, saved, **EXACT)


def test_compiling_does_not_change_the_names(one, tmp_path):
    saved = nn.Linear(2, 2)
    assert_same(round_trip(one, tmp_path, torch.compile(saved, backend="eager"), nn.Linear(2, 2)), saved, **EXACT)


def test_gradients_keep_the_layout_that_a_fused_update_needs(one, tmp_path):
    saved, fresh = (nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last) for _ in range(2))
    saved(torch.randn(1, 3, 4, 4)).sum().backward()
    round_trip(one, tmp_path, saved, fresh)
    torch.testing.assert_close(fresh.weight.grad, saved.weight.grad, check_stride=True, **EXACT)


def test_a_lazy_module_takes_its_shapes_from_the_checkpoint(one, tmp_path):
    with pytest.raises(TypeError, match=r"`it` cannot be saved. `weight` has no values yet"):
        shoal.Checkpoint(one, tmp_path, it=nn.LazyLinear(2)).save(0)
    assert_same(round_trip(one, tmp_path, saved := nn.Linear(3, 2), nn.LazyLinear(2)), saved, **EXACT)


class Table(Rows):
    """Stands for a tensor on other machines. Each row holds its own number."""

    shape, dtype = torch.Size([30_000, 4]), torch.float32

    def __init__(self):
        self.reads = []

    def read(self, start, stop):
        self.reads.append(stop - start)
        return torch.arange(start, stop, dtype=self.dtype)[:, None].expand(-1, 4)


def test_a_table_is_never_whole(one, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE", 16 * 7000)
    checkpoint = shoal.Checkpoint(one, tmp_path, state={"table": (table := Table()), "small": torch.ones(3)})
    checkpoint.save(1)
    assert table.reads == [7000] * 4 + [2000]
    with checkpoint.reading(1, ["state"]) as stored:
        rows = stored.state("state")["table"]
        assert isinstance(rows, Rows)
        assert_same(rows.read(6990, 21_010), table.read(6990, 21_010), **EXACT)
        assert_same(safetensors.torch.load_file(f"{stored.path}/state.safetensors")["table"], table.read(0, 30_000))
        mapped = rows.mapped()
    assert_same(mapped, table.read(0, 30_000), **EXACT)


def test_an_evaluator_restores_some_objects_of_a_given_step(one, tmp_path):
    objects = job(one, 0)
    checkpoint, weights = shoal.Checkpoint(one, tmp_path, **objects), {}
    for step in (1, 2):
        train(one, training_step(objects["model"], objects["optimizer"]), batches())
        checkpoint.save(step)
        weights[step] = one.state_dict(objects["model"])
    evaluator = shoal.Checkpoint(one, tmp_path, model=(model := mlp()))
    before = torch.get_rng_state()
    assert (evaluator.steps(), evaluator.restore(1, resume=False)) == ([1, 2], 1)
    assert_same([model.state_dict(), torch.get_rng_state()], [weights[1], before], **EXACT)
    assert model[0].weight.grad is None
    with pytest.raises(FileNotFoundError, match=r"no checkpoint of step 3. Its steps are \[1, 2\]"):
        evaluator.restore(3)


class Picky:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if state:
            raise KeyError("not mine")


def with_buffer(size):
    module = nn.Linear(2, 2)
    module.register_buffer("mask", torch.ones(size))
    return module


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: {"z": nn.Linear(2, 3)}, r"In `z`, weight has the shape \(2, 2\) in the checkpoint and \(3, 2\)"),
        (lambda: {"z": nn.Linear(2, 2)}, "mask is only in the checkpoint"),
        (lambda: {"z": with_buffer(3)}, "size mismatch for mask"),
        (lambda: {"z": {}}, "the checkpoint has the module where the script has the object"),
        (lambda: {"optimizer": torch.optim.SGD(mlp().parameters())}, "optimizer AdamW where .* optimizer SGD"),
        (lambda: {"optimizer": torch.optim.AdamW(mlp()[2:].parameters())}, "params.0 has the shape"),
        (lambda: {"scheduler": Picky()}, "not mine"),
        (lambda: {"extra": {}}, "has no `extra`. It holds `model`, `progress`, `scheduler`, `z`, `optimizer`"),
    ],
)
def test_another_models_checkpoint_is_refused_and_changes_nothing(one, other, message, tmp_path):
    shoal.Checkpoint(one, tmp_path, **job(one, 0), progress={"epoch": 3}, z=with_buffer(2)).save(1)
    objects = job(one, 1) | {"progress": {"epoch": 0}} | other()
    before, random_before = copy.deepcopy(objects), torch.get_rng_state()
    with pytest.raises((ValueError, RuntimeError, KeyError), match=message):
        shoal.Checkpoint(one, tmp_path, **objects).restore()
    for name in objects.keys() - {"scheduler"}:
        assert_same(objects[name], before[name], **EXACT)
    assert torch.equal(torch.get_rng_state(), random_before)


def test_another_models_checkpoint_is_not_pushed_out(one, tmp_path):
    shoal.Checkpoint(one, tmp_path, model=nn.Linear(2, 2)).save(1)
    checkpoint = shoal.Checkpoint(one, tmp_path, keep=1, model=nn.Linear(2, 3))
    with pytest.raises(ValueError, match="belongs to another model"):
        checkpoint.save(2)
    assert checkpoint.steps() == [1]


def test_saving_is_due_by_steps(one, tmp_path):
    with shoal.Checkpoint(one, tmp_path, keep=None, every_steps=10) as checkpoint:
        assert [step for step in (0, 1, 9, 10, 10, 11, 23, 29, 30) if checkpoint.maybe_save(step)] == [10, 23, 30]
    with shoal.Checkpoint(one, tmp_path, every_steps=1e1) as checkpoint:
        assert (checkpoint.steps(), checkpoint.restore()) == ([10, 23, 30], 30)
        assert [checkpoint.maybe_save(step) for step in (np.int64(31), torch.tensor(40))] == [False, True]


@pytest.mark.parametrize(("options", "saved"), [({}, [600]), ({"every_seconds": 250}, [300, 600, 900])])
def test_saving_is_due_by_seconds(one, options, saved, tmp_path, monkeypatch):
    class Clock:
        now = 0
        monotonic = classmethod(lambda cls: cls.now)

    monkeypatch.setattr(schedule, "time", Clock)
    with shoal.Checkpoint(one, tmp_path, **options) as checkpoint:
        for Clock.now in range(100, 1000, 100):
            checkpoint.maybe_save(Clock.now)
    assert checkpoint.steps() == saved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": 0}, "keep=0 is not a whole number of at least 1"),
        ({"every_steps": 2.5}, "every_steps=2.5 is not a whole number"),
        ({"every_seconds": "60"}, "every_seconds='60' is not a number"),
        ({"directory": " "}, "empty text"),
        ({"directory": None}, "directory=None is not a path"),
        ({"directory": "run/000002-step-20/"}, r"is one checkpoint.*run', and call restore\(20\)"),
        ({"strategy": nn.ReLU()}, "takes a strategy first, and got a ReLU"),
        ({"epoch": 3}, r"`epoch` is a int.*progress=\{'epoch': epoch\}"),
        ({"data": torch.utils.data.DataLoader([1])}, r"Pass strategy.distribute_dataset\(data\)"),
        ({"pair": (nn.ReLU(), 3)}, "`pair` has values that cannot be restored in a tuple"),
        ({"a": [nn.ReLU()], "a.0": {}}, "'a.0' is used twice"),
    ],
)
def test_bad_arguments_are_named(one, arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        shoal.Checkpoint(**{"strategy": one, "directory": tmp_path, **arguments})


def test_what_cannot_be_saved_is_refused_at_the_call(two, tmp_path):
    checkpoint = shoal.Checkpoint(two, tmp_path, state={"nested": [{"fn": print}]})
    with pytest.raises(TypeError, match=r"`state` cannot be saved. `nested.0.fn` is a builtin_function"):
        checkpoint.save(1)
    with pytest.raises(ValueError, match="step=-1 is not a whole number"):
        checkpoint.save(-1)
    with pytest.raises((RuntimeError, TypeError), match=r"A Checkpoint is used outside strategy.run"):
        two.run(lambda: checkpoint.save(1))
    assert not list(tmp_path.iterdir())
