"""What a script changes between calls reaches every replica, and what a step changes is never lost in silence."""

import copy
import dataclasses
import functools
import gc
import importlib
import os
import random
import types
import weakref

import numpy as np
import pytest
import settings
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain import WIDTH, assert_like_plain, batches, mlp, on_each, replica_id, train, training_step
from setups import CENTRAL_2, CLUSTERS, LOCAL, MIRRORED_2, MIRRORED_3, slow
from torch import nn
from torch.nn.utils import parametrize

import shoal
from shoal.runtime.mirror.writes import Watch
from shoal.testing import strategies
from shoal.torch_internals import CAN_SWAP_MEMORY

GAIN = 1.0


@dataclasses.dataclass
class Options:
    nested: types.SimpleNamespace
    array: np.ndarray


class Model(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("offset", torch.zeros(3, dtype=torch.float64))
        self.options = Options(types.SimpleNamespace(steps=[{"scale": 1.0}]), np.ones(3))

    def forward(self, x):
        scores = self.body(x.to(self.offset.dtype)) * self.options.nested.steps[-1]["scale"] * self.factor
        scores = scores * torch.as_tensor(self.options.array).to(scores.dtype) + self.offset
        return settings.adjust(scores * GAIN) * (1 if self.training else 0.5)


class Scaled(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x * self.by


class Script:
    """Each `change_` method is something that a script may do between two calls, given a number near 1."""

    def __init__(self, patch):
        self.patch, self.model, self.hooks = patch, Model(), []
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.saved = copy.deepcopy((self.model.body[2].state_dict(), self.optimizer.state_dict()))
        self.weight = self.model.body[2].weight
        self.step = training_step(self.model, self.optimizer)

    def change_mode(self, _):
        self.model.train(not self.model.training)

    def change_learning_rate(self, value):
        self.optimizer.param_groups[0]["lr"] *= value

    def change_frozen(self, _):
        self.weight.requires_grad_(not self.weight.requires_grad)

    def change_by_saving(self, _):
        self.saved = copy.deepcopy((self.model.body[2].state_dict(), self.optimizer.state_dict()))

    def change_by_loading_weights(self, _):
        self.model.body[2].load_state_dict(self.saved[0])

    def change_by_loading_optimizer(self, _):
        if len(self.saved[1]["param_groups"]) == len(self.optimizer.param_groups):
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))

    def change_optimizer_state(self, value):
        for state in self.optimizer.state.values():
            state["exp_avg"].data.mul_(value)

    def change_weight_in_place(self, value):
        with torch.no_grad():
            self.weight.mul_(value)

    def change_weight_through_data(self, value):
        self.weight.data[0] = value / 10

    def change_weight_through_numpy(self, value):
        self.weight.detach().numpy()[1] = value / 10

    def change_weights_memory(self, _):
        self.weight.data = self.weight.data.t()

    def change_buffer(self, value):
        self.model.offset = self.model.offset + torch.tensor([value, 0, 0], dtype=self.model.offset.dtype)

    def change_layer(self, value):
        self.model.body[3] = Scaled(value)

    def change_by_adding_a_layer(self, _):
        self.model.body.append(layer := nn.Linear(3, 3).double())
        self.optimizer.add_param_group({"params": layer.parameters()})

    def change_by_adding_a_hook(self, value):
        self.hooks.append(self.model.body[1].register_forward_hook(lambda layer, inputs, output: output * value))
        self.hooks.append(self.model.body[0].weight.register_hook(lambda gradient: gradient + value / 1000))

    def change_by_removing_a_hook(self, _):
        if self.hooks:
            self.hooks.pop().remove()

    def change_parametrization(self, value):
        if parametrize.is_parametrized(self.model.body[4]):
            parametrize.remove_parametrizations(self.model.body[4], "weight")
        else:
            parametrize.register_parametrization(self.model.body[4], "weight", Scaled(value))

    def change_nested_attribute(self, value):
        self.model.options.nested.steps[-1]["scale"] = value

    def change_nested_list(self, value):
        self.model.options.nested.steps.append({"scale": value})

    def change_array(self, value):
        self.model.options.array[0] = value

    def change_global(self, value):
        self.patch.setitem(globals(), "GAIN", value)

    def change_global_of_another_module(self, value):
        self.patch.setattr(settings, "SCALE", value)

    def change_inside_a_global(self, value):
        self.patch.setitem(settings.SHIFTS, "by", [torch.tensor([value, 0, 0])])

    def change_class_attribute(self, value):
        self.patch.setattr(Model, "factor", value)

    def change_method(self, value):
        self.patch.setattr(Scaled, "forward", lambda layer, x: x * layer.by + value)

    def change_function(self, value):
        self.patch.setattr(settings, "adjust", lambda x: x * value)

    def change_dtype(self, _):
        self.model.float().double()


CHANGES = sorted(name for name in vars(Script) if name.startswith("change_"))


def following(changes):
    def script(strategy):
        with pytest.MonkeyPatch.context() as patch:
            state, losses = Script(patch), []
            for group, batch in zip(changes, batches([7] * len(changes)), strict=True):
                for name, value in group:
                    getattr(state, name)(value)
                losses += train(strategy, state.step, [batch])
            return losses, copy.deepcopy(state.model.state_dict()), state.optimizer

    return script


@pytest.mark.parametrize("change", CHANGES)
@strategies(MIRRORED_2, CENTRAL_2, slow(CLUSTERS))
def test_each_change(strategy, change):
    before = [("change_layer", 0.9), ("change_by_adding_a_hook", 0.9)]
    assert_like_plain(strategy, following([before, [], [(change, 0.7)], [(change, 1.2)], []]), rtol=1e-6, atol=1e-6)


@strategies(MIRRORED_3, slow(CENTRAL_2, CLUSTERS))
@given(st.lists(st.lists(st.tuples(st.sampled_from(CHANGES), st.floats(0.5, 1.5)), max_size=4), min_size=4, max_size=8))
def test_random_sequences_of_changes(strategy, changes):
    assert_like_plain(strategy, following(changes), rtol=1e-5, atol=1e-5)


def test_library_that_the_script_has_patched(two, monkeypatch):
    monkeypatch.setattr(nn.Hardtanh, "forward", lambda layer, x: x + 1)
    model = nn.Sequential(nn.Hardtanh(), nn.Hardswish())

    def step():
        return model(torch.tensor(5.0)).item()

    assert on_each(two, step) == [6, 6]
    monkeypatch.setattr(nn.functional, "hardswish", lambda x, inplace: x * 10)
    assert on_each(two, step) == [60, 60]
    monkeypatch.undo()
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: output * 3):
        assert on_each(two, step) == [27, 27]
    assert on_each(two, step) == pytest.approx([2 / 3] * 2)


def test_registry_that_a_library_fills_as_a_model_is_built(two):
    two.run(lambda: setattr(nn.modules.module, "_EXTRA", {}))  # Stands for the one that transformers keeps.
    nn.modules.module._EXTRA[str(Scaled)], model = "entry", Scaled(1)
    assert on_each(two, lambda: nn.modules.module._EXTRA[str(type(model))]) == ["entry"] * 2


def test_model_that_its_own_pickling_changes(two):
    def script(strategy):
        model = torch.fx.symbolic_trace(mlp())
        return train(strategy, training_step(model, torch.optim.Adam(model.parameters())), batches()), model

    assert_like_plain(two, script)


def test_weights_that_were_loaded_by_mapping_a_file(two, tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "weights")

    def script(strategy):
        model = mlp()
        model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
        losses = train(strategy, training_step(model, torch.optim.Adam(model.parameters())), batches())
        assert not (CAN_SWAP_MEMORY and Watch.of(model[2].weight.untyped_storage()).is_foreign)
        return losses, model

    assert_like_plain(two, script)


def test_cached_function_and_environment(two, monkeypatch):
    @functools.cache
    def scale():
        return os.environ["SHOAL_TEST_SCALE"]

    for value in ("1", "2"):
        monkeypatch.setenv("SHOAL_TEST_SCALE", value)
        scale.cache_clear()
        assert on_each(two, lambda: scale()) == [value] * 2


def test_arrays_and_generators_stay_one_object(two):
    model = nn.Identity()
    array, generator = model.array, model.generator = np.zeros(1), np.random.default_rng(0)
    two.run(lambda: model.training)

    def step():
        array[0] += generator.random()
        return model.array[0] + model.generator.random()

    assert on_each(two, step) == [np.random.default_rng(0).random(2).sum()] * 2


@pytest.mark.parametrize("size", [0, 2, 1 << 20])
def test_watched_tensor_can_grow(two, size):
    tensor = torch.zeros(size)
    two.run(lambda: tensor.sum())
    tensor.resize_(size + 2).fill_(1)
    assert on_each(two, lambda: tensor.resize_(size + 4)[-2:].fill_(1).sum() + tensor[:-2].sum()) == [size + 4] * 2


class Trainer:
    def __init__(self):
        self.model, self.total = nn.Linear(1, 1), 0
        self.model.trainer = self

    def step(self):
        self.total += replica_id()


def test_captured_object_that_a_module_also_holds(two):
    trainer, outputs = Trainer(), []
    two.run(trainer.model, args=(torch.ones(1),))
    with pytest.raises(shoal.MismatchError, match="trainer` differently"):
        two.run(trainer.step)
    trainer.model.register_forward_hook(functools.partial(lambda seen, *call: seen.append(call[-1]), outputs))
    with pytest.raises(shoal.MismatchError, match="_forward_hooks"):
        two.run(lambda model: model(torch.ones(1) * replica_id()), args=(trainer.model,))


def test_script_may_overwrite_what_a_step_only_overwrites(two):
    model = nn.Identity()

    def step():
        model.last = torch.rand(3)

    for _ in range(2):
        two.run(step)
        model.last = torch.rand(3)
    two.run(step)
    assert torch.equal(on_each(two, lambda: model.last)[0], model.last)


def test_optimizer_cannot_differ_between_replicas(two):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1), momentum=0.9)
    update = training_step(model, optimizer)
    train(two, update, batches([4]))
    for message, meddle in {
        "different learning rate": lambda: optimizer.param_groups[0]["lr"].fill_(1 + replica_id()),
        "drift apart": lambda: optimizer.state[model[2].weight]["momentum_buffer"].mul_(replica_id()),
    }.items():
        with pytest.raises(shoal.MismatchError, match=message):
            train(two, lambda batch, meddle=meddle: (meddle(), update(batch))[1], batches([4]))


def test_step_that_holds_optimizer_state_by_itself(two):
    def script(strategy):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        update = training_step(model, optimizer)
        train(strategy, update, batches())
        average = optimizer.state[model[2].weight]["exp_avg"]
        strategy.run(lambda: average.mul_(0.5))
        train(strategy, lambda batch: (update(batch), average.mul_(0.5))[0], batches())
        return model, optimizer

    assert_like_plain(two, script)


def test_converted_dtype(two):
    model = mlp()
    assert on_each(two, lambda: model[2].weight.dtype) == [torch.float64] * 2
    model.bfloat16()
    for weight in on_each(two, lambda: model[2].weight.data):
        torch.testing.assert_close(weight, model[2].weight.data)


def test_views_stay_views_and_arrays_stay_aliases(two):
    array = np.zeros(4)
    whole = torch.from_numpy(array)
    tail = whole[2:]
    two.run(lambda: tail.add_(1) is whole)
    array[0] = 5
    assert [value.tolist() for value in on_each(two, lambda: whole)] == [[5, 0, 1, 1]] * 2


def test_reloaded_module(two, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text("class Thing:\n    def value(self): return 1\n")
    module = importlib.import_module("edited")
    old = module.Thing()
    assert on_each(two, lambda: old.value()) == [1, 1]
    (tmp_path / "edited.py").write_text("class Thing:\n    def value(self): return 22\n")
    importlib.reload(module)
    assert on_each(two, lambda: (old.value(), module.Thing().value())) == [(1, 22)] * 2


def test_module_imported_inside_the_step(two, monkeypatch):
    def step():
        import settings

        return settings.SCALE

    monkeypatch.setattr(settings, "SCALE", 3.0)
    assert on_each(two, step) == [3.0, 3.0]


def test_surroundings(two):
    def step():
        return (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), (torch.ones(1, 1) @ torch.ones(1, 1)).dtype)

    with torch.no_grad(), torch.autocast("cpu"):
        assert on_each(two, step) == [(False, False, torch.bfloat16)] * 2
    with torch.inference_mode():
        assert on_each(two, step) == [(False, True, torch.float32)] * 2
    assert on_each(two, step) == [(True, False, torch.float32)] * 2


def test_two_strategies_take_turns_with_one_model(two, three):
    def script(strategy):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        step = training_step(model, optimizer)
        runners = [two, three, three, two, two] if isinstance(strategy, shoal.Strategy) else [strategy] * 5
        return (
            [train(runner, step, [batch]) for runner, batch in zip(runners, batches(), strict=True)],
            model,
            optimizer,
        )

    assert_like_plain(shoal.get_strategy(), script)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def reseed():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)


@strategies(LOCAL, CLUSTERS)
def test_each_replica_has_its_own_reproducible_stream(strategy):
    reseed()
    expected = draws()
    reseed()
    first = on_each(strategy, draws) + on_each(strategy, draws)
    assert draws() == expected
    assert len({value for drawn in [expected, *first] for value in drawn}) == 3 * (len(first) + 1)
    for _ in range(2):
        reseed()
        assert on_each(strategy, draws) + on_each(strategy, draws) == first


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.cache = None, {}

    def forward(self, x):
        self.hidden = x if self.hidden is None else self.hidden + x
        return self.hidden, self.cache.setdefault(replica_id(), len(self.cache) + x)


def test_state_that_a_replica_builds_stays_its_own(two):
    model = Recurrent()

    def run(value):
        results = on_each(two, lambda: model(torch.tensor([value, replica_id()])))
        return [[part.tolist() for part in result] for result in results]

    run(1)
    model.eval()
    assert run(2) == [[[3, 0], [1, 0]], [[3, 2], [1, 1]]]
    model.hidden.zero_()
    model.cache.clear()
    assert run(4) == [[[4, 0], [4, 0]], [[4, 1], [4, 1]]]
    kept, model.hidden = model.hidden, None
    assert run(5)[1][0] == [5, 1]
    assert [value.tolist() for value in on_each(two, lambda: kept)] == [[4, 0], [4, 1]]


@pytest.mark.parametrize("derive", [torch.Tensor.detach, torch.Tensor.clone, lambda hidden: hidden.mul_(2)])
def test_script_cannot_derive_from_a_replicas_own_state(two, derive):
    model = Recurrent()

    def step():
        return model(torch.tensor([1.0, 2 + replica_id()]))[0]

    two.run(step)
    model.hidden = derive(model.hidden)
    with pytest.raises((RuntimeError, TypeError), match=r"`model.hidden`.*inside strategy.run"):
        two.run(step)
    model.hidden = None
    assert [value.tolist() for value in on_each(two, step)] == [[1, 2], [1, 3]]


def test_step_that_changes_a_captured_object_differently(two):
    total, running, outputs, counts = 0.0, torch.zeros(()), [], {"seen": 0}
    array, options = np.zeros(2), types.SimpleNamespace(best=0)

    def rebinds():
        nonlocal total
        total += replica_id()

    def on_one_replica():
        if replica_id() == 1:
            counts["seen"] += 1

    def fills(out):
        out[replica_id()] = 1

    for name, step, args in [
        ("total", rebinds, ()),
        ("running", lambda: running.add_(replica_id()), ()),
        ("outputs", lambda: outputs.append(torch.tensor(replica_id())), ()),
        ("counts", on_one_replica, ()),
        ("options", lambda: setattr(options, "best", replica_id()), ()),
        ("array", lambda: fills(array), ()),
        (r"args\[0\]", fills, (np.zeros(2),)),
        (r"args\[0\]", fills, ([0, 0],)),
    ]:
        with pytest.raises(shoal.MismatchError, match=rf"`{name}.*strategy.reduce"):
            two.run(step, args=args)
    state = on_each(two, lambda: (total, running.item(), len(outputs), counts["seen"], options.best, array.sum()))
    assert state == [(0, 0, 1, 0, 0, 1)] * 2


def test_step_that_changes_a_captured_object_alike(two):
    count, history = 0, []

    def step():
        nonlocal count
        count += 1
        history.append({"sum": shoal.get_replica_context().all_reduce("sum", torch.tensor(count))})
        return sum(entry["sum"].item() for entry in history)

    assert on_each(two, step) == [2, 2]
    history[0]["sum"].add_(10)
    assert on_each(two, step) == [16, 16]
    assert count == 2


@strategies(MIRRORED_2, CENTRAL_2)
def test_weights_cannot_drift_apart(strategy):
    model = mlp()
    train(strategy, training_step(model, torch.optim.Adam(model.parameters())), batches([4]))
    with pytest.raises(shoal.MismatchError, match=r"`model.2.weight` different on each replica"):
        strategy.run(lambda: model[2].weight.data.normal_())
    assert all(torch.equal(weight, model[2].weight) for weight in on_each(strategy, lambda: model[2].weight))


def test_gradient_cannot_reach_a_graph_outside_the_step(two):
    model = nn.Linear(2, 2)
    features = model(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"computed outside strategy\.run"):
        two.run(lambda: features.sum().backward())


def test_buffers(three):
    model = nn.BatchNorm1d(1, momentum=1.0)
    model.register_buffer("written", torch.zeros(()))
    model.register_buffer("replaced", None)

    def step(x):
        model(x)
        model.written += 1 + replica_id()
        model.replaced = torch.ones(1 + replica_id())

    (batch,) = three.distribute_dataset([torch.arange(7.0)[:, None]])
    three.run(step, args=(batch,))
    expected = [[3.0], [(3 * 1 + 4 * 0.5) / 7], 1, 1.0, [1.0]]
    for buffers in on_each(three, lambda: list(model.buffers())):
        assert [buffer.tolist() for buffer in buffers] == [pytest.approx(value) for value in expected]


def count_tables():
    gc.collect()
    return sum(type(obj) is nn.Parameter and obj.shape == (WIDTH, 77) for obj in gc.get_objects())


@pytest.mark.parametrize("has_cycle", [False, True])
def test_dropped_models_are_freed_everywhere(two, has_cycle):
    def train_once():
        model = nn.Linear(77, WIDTH).double()
        optimizer = torch.optim.Adam(model.parameters())
        if has_cycle:
            model.register_forward_hook(lambda *_: model.bias.sum())
        step = training_step(model, optimizer, lambda model, x: model(x).sum())
        train(two, step, [torch.ones(2, 77).double()] * 2)
        assert on_each(two, count_tables) == [1, 1]
        return weakref.ref(model)

    reference = train_once()
    if has_cycle:
        gc.collect()
    assert reference() is None
    assert on_each(two, count_tables) == [0, 0]
