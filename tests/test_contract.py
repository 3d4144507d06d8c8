"""Every synchronous strategy gives plain PyTorch's losses, weights and optimizer state."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from plain import (
    WIDTH,
    Plain,
    assert_like_plain,
    batches,
    gradients,
    loss_of,
    mlp,
    on_each,
    splits_models,
    train,
    training_step,
)
from setups import CONTRACT, GLOO_TO_ONE_2, HIERARCHICAL_5, MIRRORED_2, SHARD, SUMMING_2, slow
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.testing import strategies

SPECIAL = {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
STOCK = sorted({name for name, value in vars(optim).items() if isinstance(value, type)} - SPECIAL)
OPTIMIZERS = {
    **{name: getattr(optim, name) for name in STOCK},
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "tensor lr": lambda weights: optim.AdamW(weights, lr=torch.tensor(0.01)),
    "fused": partial(optim.AdamW, fused=True),
    "foreach": partial(optim.RMSprop, lr=1e-3, foreach=True, centered=True, momentum=0.5),
    "decaying": partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5),
}


@pytest.fixture(params=CONTRACT)
def strategy(request):
    return request.param


def refused_if_sharded(strategy, message, applies=True):
    if applies and splits_models(strategy):
        return pytest.raises((TypeError, ValueError, RuntimeError), match=message)
    return nullcontext()


def standard(make_model=mlp, make_optimizer=optim.Adam, data=batches, loss=loss_of):
    def script(strategy):
        model = strategy.shard(make_model())
        optimizer = make_optimizer(model.parameters())
        losses = train(strategy, training_step(model, optimizer, loss), data())
        return losses, model, optimizer, gradients(strategy, model)

    return script


def custom(make_step, make_optimizer=OPTIMIZERS["momentum"], make_model=mlp):
    def script(strategy):
        model = strategy.shard(make_model())
        optimizer = make_optimizer(model.parameters())
        return train(strategy, make_step(model, optimizer), batches()), model, optimizer

    return script


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(strategy, name):
    with refused_if_sharded(strategy, "Adafactor needs whole weights", name == "Adafactor"):
        assert_like_plain(strategy, standard(make_optimizer=OPTIMIZERS[name]))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "momentum"])
def test_fused_kernels_in_float32(strategy, name):
    script = standard(partial(mlp, torch.float32), OPTIMIZERS[name], partial(batches, dtype=torch.float32))
    assert_like_plain(strategy, script, rtol=1e-3, atol=2e-4)


def test_muon(strategy):
    script = standard(make_optimizer=lambda weights: optim.Muon([w for w in weights if w.ndim == 2]))
    with refused_if_sharded(strategy, "Muon needs whole weights"):
        assert_like_plain(strategy, script, rtol=1e-3, atol=1e-4)  # It works in bfloat16.


@pytest.mark.parametrize(
    "make_optimizer",
    [partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"), optim.Adam],
    ids=["LBFGS", "Adam"],
)
def test_closure(strategy, make_optimizer):
    def make_step(model, optimizer):
        def closure(batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch) + sum(weight.square().sum() for weight in model.parameters()) / 100
            loss.backward()
            return loss

        return lambda batch: optimizer.step(partial(closure, batch))

    with refused_if_sharded(strategy, "LBFGS needs whole weights", make_optimizer is not optim.Adam):
        assert_like_plain(strategy, custom(make_step, make_optimizer))


class SignDescent(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["norm"] = weight.grad.norm()
            weight.data.sub_(weight.grad / self.state[weight]["norm"], alpha=self.param_groups[0]["lr"])


class CountingAdam(optim.Adam):
    def step(self, closure=None):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        return super().step(closure)


@pytest.mark.parametrize("make_optimizer", [SignDescent, CountingAdam])
def test_users_own_optimizer(strategy, make_optimizer):
    assert_like_plain(strategy, standard(make_optimizer=make_optimizer))


@pytest.mark.parametrize("is_in_step", [False, True])
def test_parameter_groups_and_scheduler(strategy, is_in_step):
    def script(strategy):
        model = strategy.shard(mlp())
        optimizer = optim.AdamW([{"params": model[:2].parameters(), "lr": 0.1}, {"params": model[2:].parameters()}])
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, [lambda n: 0.5**n, lambda n: 1 + n])
        update = training_step(model, optimizer)

        def step(batch):
            loss = update(batch)
            if is_in_step:
                scheduler.step()
            return loss

        losses = []
        for batch in batches():
            losses += train(strategy, step, [batch])
            if not is_in_step:
                scheduler.step()
        return losses, model, optimizer, scheduler.get_last_lr()

    assert_like_plain(strategy, script)


def test_clipping_sees_the_global_gradient(strategy):
    def make_step(model, optimizer):
        def step(batch):
            optimizer.zero_grad(set_to_none=False)
            loss_of(model, batch).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return norm

        return step

    assert_like_plain(strategy, custom(make_step))


def test_grad_scaler(strategy):
    def make_step(model, optimizer):
        scaler = torch.amp.GradScaler(shoal.get_strategy().device.type, growth_interval=2)

        def step(batch):
            optimizer.zero_grad()
            loss = loss_of(model, (batch[0].float(), batch[1]))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss * scaler.get_scale()

        return step

    assert_like_plain(strategy, custom(make_step, make_model=partial(mlp, torch.float32)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("defers", [False, True], ids=["synchronised", "no_sync"])
def test_accumulation_across_steps(strategy, defers):
    def script(strategy):
        model = strategy.shard(mlp())
        optimizer = optim.Adam(model.parameters())

        def step(batch, is_last):
            if defers and not is_last:
                with shoal.no_sync():
                    loss_of(model, batch).backward()
            else:
                loss_of(model, batch).backward()
            if is_last:
                optimizer.step()

        for index, batch in enumerate(strategy.distribute_dataset(batches((5, 1, 8, 7, 2, 3)))):
            strategy.run(step, args=(batch, index % 3 == 2))
            if index % 3 == 2:
                optimizer.zero_grad(set_to_none=index == 5 or splits_models(strategy))
        return model, optimizer

    assert_like_plain(strategy, script)


def test_accumulation_within_a_step(strategy):
    def make_step(model, optimizer):
        def step(batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            with shoal.no_sync():
                model(batch[0]).square().mean().backward()
            model[0](batch[0]).mean().backward()
            optimizer.step()
            return loss

        return step

    assert_like_plain(strategy, custom(make_step))


def test_optimizer_steps_outside_run(strategy):
    def script(strategy):
        model = strategy.shard(mlp())
        optimizer = optim.Adam(model.parameters())
        for index, batch in enumerate(strategy.distribute_dataset(batches())):
            optimizer.zero_grad()
            strategy.run(lambda batch: loss_of(model, batch).backward(), args=(batch,))
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if index % 2:
                optimizer.step()
            else:
                strategy.run(optimizer.step)
        return model, optimizer

    with refused_if_sharded(strategy, "outside strategy.run"):
        assert_like_plain(strategy, script)


def test_two_optimizers(strategy):
    def script(strategy):
        generator, critic = map(strategy.shard, (mlp(), nn.Sequential(nn.Linear(3, 5).double(), mlp())))
        optimizers = optim.Adam(generator.parameters()), optim.RMSprop(critic.parameters(), lr=1e-3)

        def step(batch):
            fake, real = generator(batch[0]), batch[0][:, :3]
            optimizers[1].zero_grad()
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean().backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            loss = F.softplus(-critic(fake)).mean()
            loss.backward()
            optimizers[0].step()
            return loss

        return train(strategy, step, batches()), generator, critic, *optimizers

    assert_like_plain(strategy, script)


def in_place(weight):
    weight -= 0.1 * weight.grad


def through_data(weight):
    weight.data.add_(weight.grad.data, alpha=-0.1)


def through_numpy(weight):
    weight.detach().numpy()[...] -= 0.1 * weight.grad.numpy()


def by_rebinding(weight):
    weight.data = weight.data - 0.1 * weight.grad


@pytest.mark.parametrize("update", [in_place, through_data, through_numpy, by_rebinding])
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_update_written_by_hand(strategy, update, with_optimizer):
    if update is through_numpy and "cuda" in on_each(strategy, lambda: shoal.get_strategy().device.type):
        pytest.skip("NumPy cannot reach a GPU.")

    def make_step(model, optimizer):
        def step(batch):
            model.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            if with_optimizer:
                optimizer.step()
            with torch.no_grad():
                for weight in model.parameters():
                    update(weight)
            return loss

        return step

    with refused_if_sharded(strategy, r"numpy\(\) is not supported", update is through_numpy):
        assert_like_plain(strategy, custom(make_step))


def test_bare_tensors_as_weights(strategy):
    def script(strategy):
        weight = torch.randn(5, 3, dtype=torch.float64).to(strategy.device).requires_grad_()
        optimizer = optim.SGD([weight], lr=0.1)
        return train(strategy, training_step(lambda x: x @ weight, optimizer), batches()), weight

    assert_like_plain(strategy, script)


def test_step_edits_optimizer_state(strategy):
    def make_step(model, optimizer):
        update = training_step(model, optimizer)

        def step(batch):
            loss = update(batch)
            calls = optimizer.param_groups[0]["calls"] = optimizer.param_groups[0].get("calls", 0) + 1
            if calls in (1, 4):
                optimizer.state[model[2].weight]["momentum_buffer"].mul_(0.5)
            return loss

        return step

    assert_like_plain(strategy, custom(make_step))


@pytest.mark.parametrize("captures_views", [False, True])
def test_moving_average_of_the_model(strategy, captures_views):
    def script(strategy):
        model = mlp()
        model, average = map(strategy.shard, (model, copy.deepcopy(model).requires_grad_(False)))
        views = (model.state_dict(), average.state_dict()) if captures_views else None
        update = training_step(model, optim.Adam(model.parameters()))

        def step(batch):
            loss = update(batch)
            sources, targets = views or (model.state_dict(), average.state_dict())
            for name, target in targets.items():
                target.lerp_(sources[name], 0.25)
            return loss

        return train(strategy, step, batches()), model, average

    with refused_if_sharded(strategy, "a view of a sharded tensor", captures_views):
        assert_like_plain(strategy, script)


class Irregular(nn.Module):
    """Has tied, frozen and unused weights, and one that only some examples use."""

    def __init__(self):
        super().__init__()
        self.body, self.tied = mlp(), nn.Linear(WIDTH, WIDTH).double()
        self.tied.weight = self.body[2].weight
        self.body[0].bias.requires_grad_(False)
        self.unused, self.rare = nn.Linear(WIDTH, WIDTH).double(), nn.Linear(WIDTH, WIDTH).double()

    def forward(self, x):
        hidden = self.tied(self.body[:4](x.view(len(x), -1)))
        if (is_rare := x[:, 0] > 1).any():
            hidden = hidden + self.rare(hidden) * is_rare[:, None]
        return self.body[4](hidden)


@pytest.mark.parametrize("name", ["AdamW", "momentum"])
def test_tied_frozen_and_unused_weights(strategy, name):
    # A layer that is split along `model` has collectives, so every replica must call it or none.
    has_both = splits_models(strategy) and min(strategy.num_replicas_in_sync, strategy.mesh.shape[-1]) > 1
    with refused_if_sharded(strategy, "The replicas disagree about what comes next", has_both):
        assert_like_plain(strategy, standard(Irregular, OPTIMIZERS[name], partial(batches, (1, 2, 12, 1, 7, 9))))


def lookups(rows=50):
    generator = torch.Generator().manual_seed(2)
    return [(torch.randint(rows, (len(y), 4), generator=generator), y) for _, y in batches()]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("make_optimizer", [optim.SparseAdam, optim.Adagrad, partial(optim.SGD, lr=0.1)])
def test_sparse_gradients(strategy, make_optimizer):
    script = standard(lambda: nn.EmbeddingBag(5000, 3, sparse=True).double(), make_optimizer, lookups)
    with refused_if_sharded(strategy, "has sparse gradients"):
        assert_like_plain(strategy, script)


class Table(nn.Module):
    def __init__(self, is_tied=False):
        super().__init__()
        self.table, self.is_tied = nn.Embedding(50_000, 3, padding_idx=1).double(), is_tied

    def forward(self, ids):
        rows = self.table(ids).mul_(2).sum(1)
        return rows + self.table.weight[:3].sum(0) if self.is_tied else rows


@pytest.mark.parametrize("is_tied", [False, True])
def test_large_dense_embedding(strategy, is_tied):
    assert_like_plain(strategy, standard(partial(Table, is_tied), data=lookups))


@pytest.mark.parametrize("habit", ["writes", "keeps", "accumulates", "differentiates"])
def test_large_embeddings_gradient_is_an_ordinary_tensor(strategy, habit):
    def script(strategy):
        model, kept = strategy.shard(Table()), []
        weight, optimizer = model.table.weight, optim.Adam(model.parameters())

        def step(batch):
            if habit != "accumulates":
                optimizer.zero_grad()
            loss = loss_of(model, batch)
            if habit == "differentiates":
                assert not torch.autograd.grad(loss, weight, retain_graph=True)[0].is_sparse
            loss.backward()
            optimizer.step()
            if habit == "writes":
                weight.grad.data.add_(1)
            return loss

        for batch in lookups():
            train(strategy, step, [batch])
            (gradient,) = gradients(strategy, model)
            kept.append(gradient if habit == "keeps" else gradient.clone())
        return model, kept

    with refused_if_sharded(strategy, "given to autograd", habit == "differentiates"):
        assert_like_plain(strategy, script)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 200).double(), nn.Linear(200, 3)
        self.middle = nn.Linear(200, 200).bfloat16()
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        return (self.last(self.middle(self.first(x).bfloat16()).float()) * self.phase).real


def test_mixed_dtypes(strategy):
    script = standard(Mixed, partial(optim.SGD, lr=0.1))
    with refused_if_sharded(strategy, "FSDP2 needs one dtype"):
        assert_like_plain(strategy, script, rtol=0.02, atol=0.02)
        torch.manual_seed(0)
        untrained = Mixed().middle.weight
        torch.manual_seed(0)
        assert not torch.equal(script(strategy)[1].middle.weight.cpu(), untrained)


def test_channels_last(strategy):
    def make_model():
        layers = nn.Conv2d(5, 40, 3), nn.Conv2d(40, 40, 3), nn.Flatten(), nn.Linear(40, 3)
        return nn.Sequential(*layers).double().to(memory_format=torch.channels_last)

    def images():
        noise = torch.randn(5, 5, 5, generator=torch.Generator().manual_seed(3))
        return [((x[..., None, None] * noise).to(memory_format=torch.channels_last), y) for x, y in batches()]

    assert_like_plain(strategy, standard(make_model, data=images))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing(strategy, is_reentrant):
    def loss(model, batch):
        hidden = checkpoint(model[1:4], model[0](batch[0]), use_reentrant=is_reentrant)
        return F.cross_entropy(checkpoint(model[4], hidden, use_reentrant=is_reentrant), batch[1])

    assert_like_plain(strategy, standard(loss=loss))


def test_gradient_penalty(strategy):
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return loss_of(model, batch) + slope.square().sum(1).mean()

    with refused_if_sharded(strategy, "create_graph=True reached"):
        assert_like_plain(strategy, standard(loss=loss))


def test_hooks_see_the_global_gradient(strategy):
    def make_step(model, optimizer):
        model[2].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        model[4].weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.sign_() is None or None)
        optimizer.register_step_post_hook(lambda *_: model[0].bias.data.mul_(0.5))
        return training_step(model, optimizer)

    with refused_if_sharded(strategy, "`register_hook` was called on a sharded tensor"):
        assert_like_plain(strategy, custom(make_step))


def test_recurrent_and_parametrized_layers(strategy):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent = nn.LSTM(1, 64, batch_first=True).double()
            self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(64, 3).double())
            for vector in self.head.buffers():  # They were drawn on the weight's device, from its generator.
                vector.fill_(len(vector) ** -0.5)

        def forward(self, x):
            return self.head(self.recurrent(x[..., None])[0][:, -1])

    assert_like_plain(strategy, standard(Model))


def masked(y):
    return y.where(y != 0, -100)


LOSSES = {
    "ignored": lambda scores, y: F.cross_entropy(scores, masked(y)),
    "weighted": lambda scores, y: F.cross_entropy(scores, y, scores.new_tensor([0.2, 1, 5.0]), label_smoothing=0.1),
    "nll": lambda scores, y: nn.NLLLoss(ignore_index=0)(scores.log_softmax(1), y),
    "image": lambda scores, y: F.cross_entropy(scores[..., None, None], masked(y)[:, None, None]),
    "compound": lambda scores, y: F.cross_entropy(scores, masked(y)).exp() / 4 + scores.square().mean(),
    "probabilities": lambda scores, y: F.cross_entropy(scores, F.one_hot(y, 3).double()),
    "global_mean": lambda scores, y: shoal.global_mean(scores.square(), (y != 0)[:, None]),
    "centred": lambda scores, y: F.cross_entropy(scores * (scores - shoal.global_mean(scores)), y),
}


def some_all_ignored():
    data = batches()
    for _, y in data:
        y[: len(y) // 2], y[-1] = 0, 2
    return data


@pytest.mark.parametrize("name", LOSSES)
def test_losses_that_do_not_count_by_examples(strategy, name):
    def loss(model, batch):
        return LOSSES[name](model(batch[0]), batch[1])

    assert_like_plain(strategy, standard(data=some_all_ignored, loss=loss))


def test_masked_loss_is_exact_in_evaluation(strategy):
    def script(strategy):
        model = strategy.shard(mlp())
        with torch.no_grad():
            return train(strategy, lambda batch: LOSSES["compound"](model(batch[0]), batch[1]), some_all_ignored())

    assert_like_plain(strategy, script)


def test_contrastive_loss_with_all_gather(strategy):
    def loss(model, batch):
        local = model(batch[0])
        return (local @ shoal.get_replica_context().all_gather(local).T).logsumexp(1).mean()

    def plain_loss(model, batch):
        return (model(batch[0]) @ model(batch[0]).T).logsumexp(1).mean()

    assert_like_plain(strategy, lambda s: standard(loss=plain_loss if isinstance(s, Plain) else loss)(s))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_sync_batch_norm(strategy, momentum):
    def script(strategy):
        def make_model():
            model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.BatchNorm1d(5, momentum=momentum), mlp()).double()
            return model if isinstance(strategy, Plain) else shoal.sync_batch_norm(model)

        return standard(make_model, partial(optim.SGD, lr=0.1), partial(batches, (12, 7, 2, 3)))(strategy)

    assert_like_plain(strategy, script)


@strategies(HIERARCHICAL_5, GLOO_TO_ONE_2)
def test_other_ways_to_reduce(strategy):
    assert_like_plain(strategy, standard(Irregular))


@strategies(SUMMING_2)
def test_summed_losses(strategy):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") + shoal.global_mean(model(batch[0]))

    assert_like_plain(strategy, lambda strategy: standard(loss=loss)(strategy)[1:])


@pytest.mark.parametrize("what", ["model", "step"])
@strategies(MIRRORED_2, slow("multi_worker_mirrored_2x1_cpu", SHARD))
def test_compiled(strategy, what):
    def script(strategy):
        def compiled(fn, when):
            is_wanted = what == when and not isinstance(strategy, Plain)
            return torch.compile(fn, backend="aot_eager", dynamic=True) if is_wanted else fn

        model = strategy.shard(mlp())
        optimizer = optim.Adam(model.parameters())
        loss = compiled(lambda model, batch: F.cross_entropy(model(batch[0]), masked(batch[1])), "model")
        step = compiled(training_step(model, optimizer, loss), "step")
        return train(strategy, step, some_all_ignored()[:2]), model, optimizer

    assert_like_plain(strategy, script)
