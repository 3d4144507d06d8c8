"""Models that are split over a mesh give plain PyTorch's numbers."""

import copy
from functools import partial

import pytest
import torch
from plain import Plain, assert_same, batches, loss_of, mlp, on_each, replica_id, train, training_step
from safetensors.torch import save_file
from setups import BATCH_AND_SHARD, MESHES_ON_A_GPU, MIRRORED_2, MODEL, SHARD, mesh, slow
from setups import SHARD_AND_MODEL as BOTH
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.testing import Combination, strategies

ACROSS_TASKS = Combination(
    "mesh_2_tasks", lambda: shoal.MeshStrategy(mesh={"shard": 2}, device="cpu"), cluster={"worker": 2}
)
OTHERS = slow(MODEL, BATCH_AND_SHARD, mesh(batch=2, model=2), mesh(shard=3))
everywhere = strategies(SHARD, BOTH, ACROSS_TASKS, *OTHERS, *MESHES_ON_A_GPU)
PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "tokens": "rowwise", "head": "colwise_gathered"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 10), nn.Linear(10, 6)
        self.rare, self.unused = nn.Parameter(torch.empty(6)), nn.Linear(1, 1)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.rare)

    def forward(self, x, is_rare):
        x = x + self.down(self.up(self.norm(x)).tanh())
        return x + self.rare * is_rare[:, None, None] if is_rare.any() else x


class Language(nn.Module):
    """It has tied weights, a scalar, and weights that some replicas, or all, leave unused."""

    def __init__(self, checkpoints=False):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(14, 6), nn.ModuleList([Block(), Block()])
        self.head, self.checkpoints = nn.Linear(6, 14, bias=False, device="meta"), checkpoints
        self.head.weight = self.tokens.weight
        self.scale = nn.Parameter(torch.tensor(0.5, device="cpu"))
        self.double()

    def forward(self, ids):
        x, is_rare = self.tokens(ids), ids[:, 0] == 0
        for block in self.blocks:
            x = checkpoint(block, x, is_rare, use_reentrant=False) if self.checkpoints else block(x, is_rare)
        return self.head(x).mul_(self.scale).transpose(1, 2)


def texts(sizes=(6, 5, 1, 4)):
    generator = torch.Generator().manual_seed(1)
    ids = [torch.randint(1, 14, (size, 3), generator=generator) for size in sizes]
    ids[1][-1, 0] = 0
    return [(each, each.roll(1, 1).where(each > 3, -100)) for each in ids]


def assert_sharded_like_plain(strategy, make_model, make_step, make_optimizer=optim.Adam, data=batches, plan=None):
    def script(runner):
        torch.manual_seed(0)
        model = runner.shard(make_model(), plan)
        optimizer = make_optimizer(model.parameters())
        return train(runner, make_step(model, optimizer), data()), model, optimizer

    (losses, model, optimizer), expected = script(strategy), script(Plain())
    assert_same(
        [losses, strategy.state_dict(model), strategy.state_dict(optimizer)],
        [expected[0], *(e.state_dict() for e in expected[1:])],
    )


def clipping_step(model, optimizer, norm_type=2.0):
    def step(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        with shoal.no_sync():
            model(batch[0]).square().mean().backward()
        loss_of(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type)
        optimizer.step()
        return norm

    return step


@everywhere
@pytest.mark.parametrize("make_optimizer", [optim.AdamW, optim.Adagrad, partial(optim.SGD, lr=0.1, momentum=0.9)])
def test_optimizers(strategy, make_optimizer):
    assert_sharded_like_plain(strategy, mlp, training_step, make_optimizer)


@everywhere
@pytest.mark.parametrize(("checkpoints", "norm_type"), [(False, 2.0), (True, torch.inf)])
def test_tied_and_unused_weights_with_masked_losses_and_clipping(strategy, checkpoints, norm_type):
    make_step = partial(clipping_step, norm_type=norm_type)
    assert_sharded_like_plain(strategy, partial(Language, checkpoints), make_step, data=texts, plan=PLAN)


class OwnAdam(optim.Adam):
    pass


def by_hand(model, optimizer):
    def step(batch):
        model.zero_grad()
        (loss := loss_of(model, batch)).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        return loss

    return step


@everywhere
def test_updates_that_work_on_dtensors(strategy):
    assert_sharded_like_plain(strategy, mlp, by_hand)
    assert_sharded_like_plain(strategy, mlp, training_step, partial(OwnAdam, foreach=False))


@everywhere
def test_output_of_a_block_that_is_changed_in_place(strategy):
    def make_model():
        layers = nn.Unflatten(1, (5, 1)), nn.Linear(1, 4), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.Flatten()
        return nn.Sequential(*layers).double()

    assert_sharded_like_plain(strategy, make_model, training_step)


@strategies(SHARD, *slow(BOTH))
def test_the_scripts_changes_reach_every_position(strategy):
    def script(runner):
        torch.manual_seed(0)
        model = runner.shard(mlp())
        optimizer = optim.Adam(model.parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for index, batch in enumerate(runner.distribute_dataset(batches())):
            model[0].bias.requires_grad_(index < 3)
            optimizer.zero_grad()
            runner.run(lambda batch: (loss_of(model, batch).backward(), optimizer.step())[1], args=(batch,))
            scheduler.step()
            with torch.no_grad():
                train(runner, partial(loss_of, model), batches([3]))
        return model

    assert_same(strategy.state_dict(script(strategy)), script(Plain()).state_dict())


@strategies(SHARD, BOTH, MIRRORED_2, *MESHES_ON_A_GPU)
def test_model_on_the_meta_device_gets_the_weights_of_its_seed(strategy):
    torch.manual_seed(0)
    expected, next_draw = mlp(torch.float32).state_dict(), torch.rand(())
    torch.manual_seed(0)
    with torch.device("meta"):
        model = mlp(torch.float32)
    assert_same(strategy.state_dict(strategy.shard(model)), expected, rtol=0, atol=0)
    assert torch.rand(()) == next_draw


@strategies(BOTH, MIRRORED_2)
def test_load_weights(strategy, tmp_path):
    state = {name: tensor.float() for name, tensor in Language().state_dict().items()}
    save_file({name: state[name] for name in list(state)[:4]}, tmp_path / "1.safetensors")
    with torch.device("meta"):
        model = Language()
        model.bare = nn.Parameter(torch.empty(3).double())
    strategy.shard(model, PLAN)
    with pytest.raises(RuntimeError, match=r"nothing gives \['bare'\] values.*load_weights"):
        strategy.run(print)
    with pytest.raises(ValueError, match=r"lack \d+ of the model's tensors"):
        strategy.load_weights(model, tmp_path)
    state["bare"] = torch.ones(3)
    save_file({name: state[name] for name in list(state)[4:] if name != "head.weight"}, tmp_path / "2.safetensors")
    strategy.load_weights(model, tmp_path)
    torch.testing.assert_close(strategy.state_dict(model), state, check_dtype=False)
    assert model.head.weight is model.tokens.weight
    assert on_each(strategy, lambda: model.bare.sum().item()) == [3, 3]


@pytest.mark.parametrize(("before", "after"), [(SHARD, BOTH), (BOTH, MIRRORED_2), (MIRRORED_2, SHARD)])
def test_checkpoint_moves_between_meshes_in_the_middle_of_accumulation(before, after, tmp_path):
    def build(runner):
        model = runner.shard(Language(), PLAN)
        return model, optim.Adam(model.parameters())

    def go(runner, model, optimizer, positions):
        for position in positions:
            train(runner, lambda batch: loss_of(model, batch).backward() or torch.zeros(()), [texts()[position]])
            if position % 2:
                runner.run(lambda: (optimizer.step(), optimizer.zero_grad())[0])

    torch.manual_seed(0)
    go(Plain(), *(expected := build(Plain())), range(4))
    torch.manual_seed(0)
    model, optimizer = build(before)
    go(before, model, optimizer, range(3))
    with shoal.Checkpoint(before, tmp_path, model=model, optimizer=optimizer) as saved:
        saved.save(3)
    model, optimizer = build(after)
    with shoal.Checkpoint(after, tmp_path, model=model, optimizer=optimizer) as saved:
        assert saved.restore() == 3
    go(after, model, optimizer, [3])
    assert_same([after.state_dict(model), after.state_dict(optimizer)], [each.state_dict() for each in expected])


@strategies(SHARD)
def test_sharded_tensor_outside_a_step_says_what_to_call(strategy):
    plain = mlp()
    model = strategy.shard(copy.deepcopy(plain))
    assert (model[2].weight.shape, sum(weight.numel() for weight in model.parameters())) == ((130, 130), 18_203)
    assert on_each(strategy, lambda: model[2].weight.to_local().shape) == [(65, 130)] * 2
    for misuse in (
        lambda: model[2].weight.sum(),
        lambda: model[2].weight.full_tensor(),
        lambda: model[2].weight.data.zero_(),
        lambda: model.load_state_dict(plain.state_dict()),
        lambda: model(batches()[0][0]),
    ):
        with pytest.raises(RuntimeError, match=r"strategy\.state_dict"):
            misuse()
    assert_same(on_each(strategy, lambda: model[2].weight), [plain[2].weight] * 2)


@strategies(SHARD, *slow(BOTH))
def test_failed_step_leaves_a_sharded_model_usable(strategy):
    def make_step(model, optimizer):
        def fail(batch, in_backward):
            hook = lambda *_: 1 / (replica_id() - 1) and None  # noqa: E731
            with (model[1].register_full_backward_hook if in_backward else model[1].register_forward_hook)(hook):
                loss_of(model, batch).backward()

        if type(model) is not nn.Sequential:
            for in_backward in (False, True):
                with pytest.raises(ZeroDivisionError):
                    train(strategy, partial(fail, in_backward=in_backward), batches([4]))
        return training_step(model, optimizer)

    assert_sharded_like_plain(strategy, mlp, make_step)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])

    def forward(self):
        return self.layers[replica_id()](torch.ones(2))


@strategies(SHARD)
def test_traps_of_fsdp2_are_errors(strategy):
    with pytest.raises(shoal.MismatchError, match=r"block `layers.0`.*\n.*block `layers.1`"):
        strategy.run(strategy.shard(Skipping()))
    model = mlp()
    early = optim.SGD(model.parameters())
    strategy.shard(model)
    with pytest.raises(ValueError, match=r"SGD was built before strategy\.shard"):
        train(strategy, training_step(model, early), batches())
    with pytest.raises(ValueError, match="Adafactor needs whole weights"):
        train(strategy, training_step(model, optim.Adafactor(model.parameters())), batches())


@strategies(BOTH)
@pytest.mark.parametrize(
    ("model", "plan", "message"),
    [
        (Language, {"blocks.*.upp": "colwise"}, r"no such layer.*blocks\.\d\.up"),
        (Language, {"head": "sideways"}, "'head' 'sideways'"),
        (Language, {"blocks.0": "colwise"}, "'blocks.0', a Block"),
        (mlp, {"4": "colwise"}, "the 3 features of '4' over a 'model' dimension of 2"),
        (lambda: nn.Sequential(nn.Embedding(2, 2, sparse=True)), None, "model.0 has sparse gradients"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2).double()), None, "model.1.bias is torch.float64"),
    ],
)
def test_what_cannot_be_sharded_is_refused_and_unchanged(strategy, model, plan, message):
    with pytest.raises(ValueError, match=message):
        strategy.shard(model := model(), plan)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ["cpu"], "mesh": {"batch": 1}}, "both devices and a mesh"),
        ({"mesh": {"data": 2}}, "a dimension 'data'"),
        ({"mesh": {"shard": 0}}, "'shard' is 0"),
        ({"mesh": {"shard": 2}, "cross_device_ops": shoal.ReductionToOneDevice()}, "cross_device_ops applies"),
    ],
)
def test_bad_meshes(options, message):
    with pytest.raises(ValueError, match=message):
        shoal.MeshStrategy(**options)


def test_mesh_that_does_not_match_the_devices(monkeypatch):
    monkeypatch.setattr("shoal.strategies.setup.accelerators", lambda: [torch.device("cuda", i) for i in range(8)])
    with pytest.raises(ValueError, match="6 positions, and there are 8 devices"):
        shoal.MeshStrategy(mesh={"batch": 3, "model": 2})


@strategies(Combination("mesh_of_devices", lambda: shoal.MeshStrategy(["cpu:0", "cpu:1"])))
def test_given_devices_it_is_mirrored(strategy):
    from torch.distributed.tensor import DTensor, Shard

    assert (strategy.mesh.mesh_dim_names, strategy.mesh.shape) == (("batch",), (2,))
    (batch,) = strategy.distribute_dataset([torch.arange(4.0)])
    whole = on_each(strategy, lambda x: DTensor.from_local(x, strategy.mesh, [Shard(0)]), batch)
    assert [each.tolist() for each in whole] == [[0, 1, 2, 3]] * 2
    assert not torch.distributed.is_initialized()
    assert_sharded_like_plain(strategy, mlp, training_step)
