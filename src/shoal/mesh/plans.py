"""Deciding how a model is split, and refusing by name what cannot be, before anything has changed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from shoal import torch_internals
from shoal.cluster.grid import Grid
from shoal.values.variables import Variable

_STYLES: dict[str, Any] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gathered": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_whole": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_OF_TRANSFORMERS = {
    "colwise_gather_output": "colwise_gathered",
    "colwise_rep": "colwise_gathered",
    "rowwise_split_input": "rowwise_whole",
    "rowwise_rep": "rowwise_whole",
    "embedding_rowwise": "rowwise",
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def stays_whole(weight: nn.Parameter) -> bool:
    """FSDP2 cannot split a scalar, and a variable has rules of its own. Both are kept alike like any weight."""
    return weight.ndim == 0 or isinstance(weight, Variable)


def check_can_be_sharded(model: nn.Module) -> None:
    for name, module in model.named_modules(prefix="model"):
        if getattr(module, "sparse", False) is True:
            raise ValueError(
                f"{name} has sparse gradients, which FSDP2 cannot reduce. Build it with sparse=False, or use "
                "ParameterServerStrategy."
            )
    for name, weight in model.named_parameters(prefix="model"):
        if torch_internals.is_sharded(weight):
            raise ValueError(f"{name} is sharded already. Call strategy.shard once, on the whole model.")
        if getattr(weight, torch_internals.TENSOR_HOOKS):
            raise ValueError(
                f"{name} has a hook from register_hook, which FSDP2 would never call. Use "
                "register_post_accumulate_grad_hook, or change .grad after backward()."
            )


def blocks_of(model: nn.Module) -> list[str]:
    """The names of the repeated blocks, each of which is gathered by itself, and last the model's own."""
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

    def keeps_to_itself(block: nn.Module) -> bool:
        own = Counter(id(weight) for _, weight in block.named_parameters(remove_duplicate=False))
        return bool(own) and all(owners[weight] == count for weight, count in own.items())

    def find(module: nn.Module, prefix: str) -> Iterator[str]:
        kinds = Counter(map(type, module.children()))
        for name, child in module.named_children():
            is_repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
            if is_repeated and type(child).forward is not nn.Module.forward and keeps_to_itself(child):
                yield prefix + name
            else:
                yield from find(child, f"{prefix}{name}.")

    blocks = [*find(model, ""), ""]
    _check_dtypes(model, blocks)
    return blocks


def styles_of(model: nn.Module, plan: Mapping[str, Any] | None, grid: Grid) -> dict[str, ParallelStyle]:
    """How each layer is split along `model`. With no plan, nor one of the model's, linear layers gather outputs."""
    layers = dict(model.named_modules(remove_duplicate=False))
    if plan is None:
        owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        tied = {name for name in layers if any(owners[id(weight)] > 1 for weight in layers[name].parameters(False))}
        plan = _plan_of_transformers(model, [name for name in layers if name not in tied], grid) or {
            name: "colwise_gathered"
            for name, layer in layers.items()
            if type(layer) is nn.Linear and layer.out_features % grid.model == 0 and name not in tied
        }
    styles: dict[str, ParallelStyle] = {}
    for pattern, style in plan.items():
        if not (names := [pattern] if pattern in layers else [name for name in layers if _matches(name, pattern)]):
            near = get_close_matches(pattern, layers, n=3, cutoff=0.3) or list(layers)[1:4]
            raise ValueError(
                f"The plan names {pattern!r}, and the model has no such layer. It has {near}, for example."
            )
        styles |= {name: _checked_style(name, layers[name], style, grid) for name in names}
    return styles if grid.model > 1 else {}


def _plan_of_transformers(model: Any, names: list[str], grid: Grid) -> dict[str, Any]:
    """The model's own, if all of it can be followed. Its entries depend on each other."""
    own = getattr(model, "_tp_plan", None) or {}
    counts = ("num_attention_heads", "num_key_value_heads")
    if not own or any((getattr(model.config, count, None) or 0) % grid.model for count in counts):
        return {}
    try:
        chosen = {name: style for pattern, style in own.items() for name in names if _matches(name, pattern)}
        return {name: _checked_style(name, model.get_submodule(name), style, grid) for name, style in chosen.items()}
    except ValueError:
        return {}


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _checked_style(name: str, layer: nn.Module, style: Any, grid: Grid) -> ParallelStyle:
    if not isinstance(style, ParallelStyle):
        word = str(style).strip().lower()
        if (make := _STYLES.get(_OF_TRANSFORMERS.get(word, word))) is None:
            raise ValueError(f"The plan gives {name!r} {style!r}. Use one of {list(_STYLES)}, or a ParallelStyle.")
        is_table = isinstance(layer, nn.Embedding)  # It takes whole ids, however it is split.
        style = _STYLES["rowwise_whole"]() if is_table and make is RowwiseParallel else make()
    if isinstance(style, ColwiseParallel | RowwiseParallel):
        if not isinstance(layer, nn.Linear | nn.Embedding):
            raise ValueError(f"The plan splits {name!r}, a {type(layer).__name__}. Name Linear and Embedding layers.")
        size = layer.weight.shape[int(isinstance(style, RowwiseParallel) == isinstance(layer, nn.Linear))]
        if size % grid.model:
            raise ValueError(
                f"The plan splits the {size} features of {name!r} over a 'model' dimension of {grid.model}. "
                "Make one a multiple of the other, or leave the layer out."
            )
    assert isinstance(style, ParallelStyle)
    return style


def _check_dtypes(model: nn.Module, blocks: list[str]) -> None:
    seen: set[int] = set()
    for block in blocks:
        weights = model.get_submodule(block).named_parameters(prefix=f"model.{block}".rstrip("."))
        own = {name: weight for name, weight in weights if id(weight) not in seen and not stays_whole(weight)}
        seen.update(map(id, own.values()))
        if len(by_dtype := {weight.dtype: name for name, weight in own.items() if weight.requires_grad}) > 1:
            listed = " and ".join(f"{name} is {dtype}" for dtype, name in by_dtype.items())
            raise ValueError(f"FSDP2 needs one dtype for the trained weights of a block, and {listed}. Use autocast.")
