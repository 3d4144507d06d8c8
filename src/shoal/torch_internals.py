"""Every private name of PyTorch that Shoal relies on. `tests/test_torch_internals.py` pins what each does."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_C: Any = torch._C

# Tensors

storage_address: Callable[[torch.Tensor], int] = _C._data_address
"""Where a tensor's storage begins. Unlike `data_ptr`, asking does not count as a write."""

mark_unwritten: Callable[[torch.Tensor], object] = torch._lazy_clone
"""Makes the storage copy-on-write. Once the returned clone is dropped, the next write copies nothing."""

is_unwritten: Callable[[torch.Tensor], bool] = _C._is_cow_tensor
"""False after any write that follows `mark_unwritten`: through `.data`, a view or a fused kernel too."""

no_torch_function: Callable[[], Any] = _C.DisableTorchFunction
no_subclass_function: Callable[[], Any] = _C.DisableTorchFunctionSubclass
has_torch_function_mode: Callable[[], int] = _C._len_torch_function_stack

TENSOR_HOOKS = "_backward_hooks"
COMPILER_ATTRIBUTES = ("_dynamo_static", "_is_frozen_param")  # Prefixes of what the compiler notes on a tensor.
ACCUMULATION_HOOKS = "_post_accumulate_grad_hooks"


def version(tensor: torch.Tensor) -> int:
    """The count of in-place operations that autograd has seen."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(storage: torch.UntypedStorage) -> int:
    """The tensors that view `storage`, counting the one behind each NumPy alias."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # PyTorch 2.11 cannot.


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchanges the memory of two storages of one size. Every view of each follows."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def as_subclass(cls: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> Any:
    """A leaf of class `cls` on the storage of `data`."""
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def intercepts_operators(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is of a wrapper subclass, whose storage means nothing."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor that may not be coalesced."""
    return tensor._indices(), tensor._values()


def in_backward_pass() -> bool:
    """Whether autograd is running the calling thread."""
    return bool(_C._current_graph_task_id() != -1)


in_function_transform: Callable[[], bool] = _C._are_functorch_transforms_active
"""Whether the caller is inside `vmap`, `torch.func.grad` or the like."""

# Settings, which are read for every call. The public accessors take several times as long.

is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
only_warns_of_nondeterminism: Callable[[], bool] = _C._get_deterministic_algorithms_warn_only
KERNEL_CHOICES = [
    (getattr(_C, f"_get_{name}_enabled"), getattr(_C, setter))
    for name, setter in {
        "mkldnn": "_set_mkldnn_enabled",
        "math_sdp": "_set_sdp_use_math",
        "flash_sdp": "_set_sdp_use_flash",
        "mem_efficient_sdp": "_set_sdp_use_mem_efficient",
        "cudnn_sdp": "_set_sdp_use_cudnn",
    }.items()
]
CPU_MATMUL_PRECISION = (
    partial(_C._get_fp32_precision_getter, "mkldnn", "matmul"),
    partial(_C._set_fp32_precision_setter, "mkldnn", "matmul"),
)

# Modules

PARAMETERS, BUFFERS = "_parameters", "_buffers"
GLOBAL_MODULE_HOOKS = (
    *("_global_forward_pre_hooks", "_global_forward_hooks", "_global_forward_hooks_with_kwargs"),
    *("_global_forward_hooks_always_called", "_global_backward_pre_hooks", "_global_backward_hooks"),
    "_global_is_full_backward_hook",
)
NORMALIZATION_LAYER = torch.nn.modules.batchnorm._NormBase
BATCH_NORM_LAYER = torch.nn.modules.batchnorm._BatchNorm

# The functions in `torch.nn.functional` look these up each time that they are called.
LOSS_KERNELS = [(_C._nn, "cross_entropy_loss"), (_C._nn, "nll_loss_nd")]
MEAN_REDUCTION, SUM_REDUCTION = 1, 2
SEEDING = (torch.random, "_manual_seed_impl")

# Optimizers

STEP_IS_TRACKED = "_wrapped_by_lr_scheduler"
"""An attribute of `optimizer.step` that keeps schedulers from wrapping it."""
STEPS_ELSEWHERE = {"_opt_called": True, "_step_supports_amp_scaling": False}
"""Attributes with which schedulers do not warn that it has never stepped, and `GradScaler` unscales by itself."""


def enable_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Does for the optimizer's class what its constructor would have done."""
    optimizer._patch_step_function()


def runs_step_hooks(fn: FunctionType) -> bool:
    """Whether `fn` is the `step` of an optimizer's class, as `enable_step_hooks` wraps it."""
    return fn.__name__ == "step" and "hooked" in fn.__dict__


def count_step_hooks(optimizer: torch.optim.Optimizer) -> int:
    """The hooks that `step` will call, global ones included."""
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return own + len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Runs a stock optimizer's update and nothing else."""
    type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]


def create_state(optimizer: Any) -> None:
    """Has a stock optimizer create the state that its next step would."""
    outputs = len(inspect.signature(optimizer._init_group).parameters) - 1
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in range(outputs)))


# torch.distributed


def process_group(engine: str, store: Any, rank: int, size: int, ip: str, timeout: timedelta) -> Any:
    """A group that `torch.distributed` does not know of. Gloo listens on `ip` alone."""
    engines: Any = torch.distributed
    if engine == "nccl":
        options = engines.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return engines.ProcessGroupNCCL(store, rank, size, options)
    options = engines.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [engines.ProcessGroupGloo.create_device(hostname=ip)]
    return engines.ProcessGroupGloo(store, rank, size, options)


# torch.compile


def uncompiled(fn: FunctionType) -> Callable[..., Any] | None:
    """What `torch.compile` or `torch.compiler.disable` wrapped to make `fn`, if one of them made it."""
    made_by_dynamo = fn.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return fn.__dict__.get("_torchdynamo_orig_callable") if made_by_dynamo else None


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether `module` is the wrapper that `torch.compile` returns."""
    return "dynamo_ctx" in module.__dict__


def uncompiled_module(obj: Any) -> Any:
    """The module that `torch.compile` wrapped to make `obj`, or else `obj`."""
    return obj._orig_mod if isinstance(obj, torch.nn.Module) and is_compiled_module(obj) else obj


def compilation_of(compiled: Any) -> tuple[Any, dict[str, Any] | None]:
    """The arguments with which `compile_again` rebuilds a compiled function or module."""
    from torch._dynamo.eval_frame import DisableContext, innermost_backend

    if isinstance(compiled, FunctionType):
        original, context = uncompiled(compiled), inspect.getclosurevars(compiled).nonlocals["self"]
    else:
        original, context = compiled._orig_mod, compiled.dynamo_ctx
    if isinstance(context, DisableContext):
        return original, None
    backend = innermost_backend(context.callback)
    return original, {"backend": backend, "nopython": context.fullgraph, "dynamic": context._dynamic}


def compile_again(original: Any, options: dict[str, Any] | None) -> Any:
    """The inverse of `compilation_of`."""
    if options is None:
        return torch.compiler.disable(original)
    return torch._dynamo.optimize(**options)(original)


_hidden: dict[Callable[..., Any], Callable[..., Any]] = {}  # The compiler warns of `functools.cache`.


def eagerly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, hidden from `torch.compile`, without paying for the compiler's import before it is called."""
    if fn not in _hidden:
        _hidden[fn] = torch._disable_dynamo(fn)
    return _hidden[fn]


def import_compiler() -> None:
    """Makes the slow import that the first use of any optimizer would."""
    import torch._dynamo  # noqa: F401
