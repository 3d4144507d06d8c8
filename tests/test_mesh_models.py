"""What real models and real steps do with sharded weights, beyond calling `forward`."""

import pytest
import torch
from plain import Plain, assert_same, batches, loss_of, mlp, train, training_step
from setups import BATCH_AND_SHARD, SHARD, mesh, slow
from setups import SHARD_AND_MODEL as BOTH
from test_mesh import PLAN, Language, assert_sharded_like_plain, texts
from torch import nn, optim
from torch.nn import functional as F

from shoal.testing import strategies

everywhere = strategies(SHARD, *slow(BOTH, BATCH_AND_SHARD, mesh(shard=3)))


@everywhere
def test_layers_blocks_and_weights_used_outside_forward(strategy):
    def by_parts(model, batch):
        hidden = model.blocks[1](model.tokens(batch[0]), batch[0][:, 0] == 0)
        hidden = model.blocks[0].down(model.blocks[0].up(hidden))
        loss = F.cross_entropy((hidden @ model.tokens.weight.T).transpose(1, 2), batch[1]) + loss_of(model, batch)
        penalty = sum(weight.square().sum() for weight in model.parameters())
        return loss + penalty / 100

    assert_sharded_like_plain(
        strategy, Language, lambda *both: training_step(*both, by_parts), optim.SGD, texts, plan=PLAN
    )


@everywhere
def test_weights_and_gradients_that_are_rebound(strategy):
    def make_step(model, optimizer):
        def step(batch):
            kept = [weight.data for weight in model.parameters()]
            for weight in model.parameters():
                weight.data = weight.data * 1.5
            loss = loss_of(model, batch)
            model.zero_grad()
            loss.backward()
            with torch.no_grad():
                loss_of(model, batch)
            for weight, data in zip(model.parameters(), kept, strict=True):
                weight.data = data
                weight.grad = (weight.grad + 0.1 * weight).detach()
                weight.grad += torch.full(weight.shape, 0.01, dtype=weight.dtype)
            optimizer.step()
            return loss

        return step

    def make_model():
        return nn.Sequential(mlp(), nn.LayerNorm(3).double())

    assert_sharded_like_plain(strategy, make_model, make_step, lambda weights: optim.SGD(weights, 0.1))


@strategies(SHARD)
def test_weights_that_a_module_also_keeps_in_a_list(strategy):
    def make_model():
        model = mlp()
        model.decayed = [model[0].weight, model[2].weight]
        return model

    def decayed_loss(model, batch):
        return loss_of(model, batch) + sum(weight.square().mean() for weight in model.decayed)

    assert_sharded_like_plain(strategy, make_model, lambda *both: training_step(*both, decayed_loss))


@strategies(SHARD)
def test_hooks_and_marks_on_weights_survive_sharding(strategy):
    def halve(weight):
        weight.grad /= 2

    def make_model():
        model = mlp()
        model[0].weight.register_post_accumulate_grad_hook(halve)
        model[2].bias.is_frozen = True
        return model

    def make_optimizer(weights):
        return optim.SGD([weight for weight in weights if not hasattr(weight, "is_frozen")], 0.1)

    assert_sharded_like_plain(strategy, make_model, training_step, make_optimizer)
    (model := mlp())[0].bias.register_hook(torch.neg)
    with pytest.raises(ValueError, match=r"model\.0\.bias has a hook"):
        strategy.shard(model)


@strategies(SHARD)
def test_what_autograd_cannot_do_through_fsdp2_is_refused(strategy):
    model, (batch, *_) = strategy.shard(mlp()), strategy.distribute_dataset(batches())

    def penalise(x, y):
        torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)

    with pytest.raises(ValueError, match="create_graph=True reached"):
        strategy.run(penalise, args=batch)
    with pytest.raises(ValueError, match="sharded weight was given to autograd"):
        strategy.run(lambda x, y: torch.autograd.grad(model(x).sum(), model[0].bias, allow_unused=True), args=batch)
    with pytest.raises(ValueError, match="sharded weight was given to autograd"):
        strategy.run(lambda x, y: model(x).sum().backward(inputs=[model[0].bias]), args=batch)


@strategies(SHARD, BOTH, marks=pytest.mark.slow)
@pytest.mark.parametrize("is_tied", [False, True])
def test_llama_trains_generates_and_is_saved(strategy, is_tied, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=14, tie_word_embeddings=is_tied, pad_token_id=0, **sizes)

    def script(runner):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).double()
        model = model if isinstance(runner, Plain) else runner.shard(model)
        step = training_step(model, optim.SGD(model.parameters(), 0.1), lambda m, b: m(b[0], labels=b[1]).loss)
        losses = train(runner, step, texts())

        def generate(ids):
            """The replicas' texts end at different times."""

            def has_ended(text, *_, **__):
                return text[:, 0] <= text.shape[1]

            text = model.generate(ids, max_new_tokens=6, stopping_criteria=[has_ended], eos_token_id=None)
            return torch.stack([F.pad(row[: row[0]], (0, 9 - row[0])) for row in text])

        (prompts,) = runner.distribute_dataset([torch.tensor([[4, 1], [3, 2], [7, 3], [6, 5]])])
        return model, losses, runner.gather(runner.run(generate, args=(prompts,)))

    (model, *actual), (plain, *expected) = script(strategy), script(Plain())
    assert_same(actual, expected)
    if "model" in repr(strategy):
        assert model.model.layers[0].mlp.down_proj.weight.placements[-1].is_shard(1)
    model.save_pretrained(tmp_path, state_dict=strategy.state_dict(model))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded, plain, rtol=1e-5, atol=1e-6)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == is_tied
