"""The step in which every position shards its copy of a model, with a guard for each of FSDP2's traps."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from shoal import nest, torch_internals
from shoal.collectives.group import scale_into
from shoal.mesh.plans import stays_whole
from shoal.training.materialising import Materialiser
from shoal.training.sharded_update import replaced_by_shards
from shoal.values import scope


def shard(
    model: nn.Module, blocks: Sequence[str], styles: Mapping[str, ParallelStyle], random_state: torch.Tensor
) -> tuple[tuple[str, ...], torch.Tensor]:
    """Returns the names of the tensors that were on the meta device and have no values, and the new random state.

    Only one block at a time is whole. All positions draw the same numbers for it, and each keeps its piece.
    """
    replica: Any = scope.current_replica()
    mesh, materialiser = replica.strategy.mesh, Materialiser(model, replica.device)
    ties, aliases = _ties(model), _aliases(model)
    torch.set_rng_state(random_state.cpu())
    for name, module in materialiser.modules():
        if name not in blocks:
            continue
        for layer in _layers_in(name, blocks, styles):
            _replace_weights(model.get_submodule(layer), partial(_split_layer, mesh["model"], styles[layer]))
        _tie_again(model, [names for names in ties if names[0].startswith(f"{name}." if name else "")])
        of_data = mesh["batch", "shard"] if mesh["batch"].size() > 1 else mesh["shard"]
        _replace_weights(module, partial(_shard_block, of_data, model, name))
    for holder, key, name in aliases:
        holder[key] = model.get_parameter(name)
    for module in model.modules():
        # A replica whose texts have ended has to go on with the others, which transformers then sees to.
        if hasattr(type(module), "_has_unfinished_sequences"):
            vars(module)["generate"] = partial(cast(Any, module).generate, synced_gpus=True)
    return tuple(materialiser.blank), torch.get_rng_state()


def _layers_in(block: str, blocks: Sequence[str], layers: Mapping[str, object]) -> list[str]:
    def block_of(layer: str) -> str:
        return next(name for name in blocks if not name or f"{layer}.".startswith(f"{name}."))

    return [layer for layer in layers if block_of(layer) == block]


def _replace_weights(module: nn.Module, replace: Any) -> None:
    before = dict(module.named_parameters(remove_duplicate=False))
    marks = {name: dict(vars(weight)) for name, weight in before.items()}  # Such as one for no weight decay.
    replace(module)
    for name, weight in module.named_parameters(remove_duplicate=False):
        if weight is not before[name]:
            replaced_by_shards[old := before[name]] = True
            if hooks := getattr(old, torch_internals.ACCUMULATION_HOOKS):
                setattr(weight, torch_internals.ACCUMULATION_HOOKS, hooks)
            vars(weight).update(marks[name] | vars(weight))
            vars(old).clear()  # FSDP2 has noted a number on it, which differs between positions.
            vars(old).update(marks[name])


def _split_layer(mesh: Any, style: ParallelStyle, layer: nn.Module) -> None:
    parallelize_module(layer, mesh, style, src_data_rank=None)
    layer.register_forward_hook(_without_views)  # Autograd would refuse to let the step change it in place.


def _shard_block(mesh: Any, model: nn.Module, name: str, block: nn.Module) -> None:
    label = f"the block `{name}`" if name else "the model"
    # Hooks of FSDP2 are lost on an output that is a view, once the step changes it in place.
    block.register_forward_hook(_without_views)
    for weight in block.parameters():
        if not weight.is_contiguous():  # Such as channels_last, which FSDP2 refuses.
            weight.data = weight.data.contiguous()
    # By default the root keeps gathered copies in place of its weights, and `model.zero_grad()` would clear theirs.
    fully_shard(
        block, mesh=mesh, reshard_after_forward=True, ignored_params=set(filter(stays_whole, block.parameters()))
    )
    # Blocks of one size would otherwise be mixed up by replicas that call them in different orders.
    block.register_forward_pre_hook(partial(_announce, label, model), prepend=True)
    torch_internals.before_fsdp_reduces(block, partial(_weigh_gradients, label))


def _without_views(block: nn.Module, args: Any, output: Any) -> Any:
    def own(leaf: Any) -> Any:
        is_view = isinstance(leaf, torch.Tensor) and leaf.requires_grad and torch_internals.is_view(leaf)
        return leaf.clone() if is_view else leaf

    return nest.map_leaves(own, output)


def _announce(label: str, model: nn.Module, block: nn.Module, *_: object) -> None:
    if torch.compiler.is_compiling():
        return torch_internals.eagerly(_announce)(label, model, block)  # type: ignore[no-any-return]
    if (replica := scope.current_replica()) is None:
        raise RuntimeError(
            "A sharded model was called outside strategy.run, where this process has only its own pieces. Call it in "
            "a step, or load strategy.state_dict(model) into a model that is not sharded."
        )
    replica.group.meet(f"the forward pass of {label}")
    torch_internals.ready_fsdp(model, block)
    return None


def _weigh_gradients(label: str, weights: list[torch.Tensor]) -> None:
    """FSDP2 counts replicas equally, and mixes gradients up if they leave different weights unused."""
    if torch.is_grad_enabled():
        raise ValueError(
            f"create_graph=True reached {label}, whose gathered weights FSDP2 frees after one backward pass. "
            "Leave a model that needs second derivatives unsharded: it is then mirrored on the mesh."
        )
    replica: Any = scope.current_replica()
    mine = bytes(weight.grad is not None and replica.share > 0 for weight in weights)
    scale = replica.loss_weight * replica.num_replicas_in_sync
    for weight, *used in zip(weights, *replica.group.meet(f"the backward pass of {label}", mine), strict=True):
        if not any(used):
            weight.grad = None
        elif weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        elif scale != 1:
            local = torch_internals.local_part(weight.grad)
            scale_into(local, local, scale)


def _ties(model: nn.Module) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight), []).append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def _aliases(model: nn.Module) -> list[tuple[Any, Any, str]]:
    """Where a module keeps a weight in a plain list or dict, which would go on holding the untrained whole."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    return [
        (holder, key, names[id(value)])
        for module in model.modules()
        for attribute, holder in vars(module).items()
        if type(holder) in (list, dict) and attribute != torch_internals.PARAMETERS
        for key, value in (holder.items() if type(holder) is dict else enumerate(holder))
        if id(value) in names
    ]


def _tie_again(model: nn.Module, ties: list[list[str]]) -> None:
    """Splitting a layer gives it new weights."""
    for first, *others in ties:
        weight = model.get_parameter(first)
        for other in others:
            if getattr(model.get_parameter(other), "placements", None) != getattr(weight, "placements", None):
                raise ValueError(
                    f"{first} and {other} are tied, and the plan splits them differently. Split both along the same "
                    "axis, as 'rowwise' for an embedding and 'colwise' for its output layer do, or neither."
                )
            owner, _, attribute = other.rpartition(".")
            if model.get_parameter(other) is not weight:
                setattr(model.get_submodule(owner), attribute, weight)
