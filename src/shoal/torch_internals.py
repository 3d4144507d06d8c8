"""Every private name of PyTorch that Shoal relies on. `tests/test_torch_internals.py` pins what each does."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return 0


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
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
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

STEP_IS_TRACKED = "_wrapped_by_lr_sched"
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
    if engine == "tpu_dist":
        return engines.Backend._plugins[engine.upper()].creator_fn(store, rank, size, timeout)
    if engine == "nccl":
        options = engines.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return engines.ProcessGroupNCCL(store, rank, size, options)
    options = engines.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [engines.ProcessGroupGloo.create_device(hostname=ip)]
    return engines.ProcessGroupGloo(store, rank, size, options)


def reduce_scatter(engine: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
    return engine._reduce_scatter_base(target, source)


def all_gather(engine: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
    return engine._allgather_base(target, source)


def finished_work(result: Any) -> Any:
    """What a process group returns for a collective that has ended."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future)


def register_group(group: Any, backend: str, ranks: Sequence[int]) -> None:
    """Makes a process group of Shoal's known to `torch.distributed` and to its operators, unless it is."""
    world = torch.distributed.distributed_c10d._world
    if group not in world.pg_map:
        world.pg_map[group], world.pg_names[group] = (backend, torch.distributed.HashStore()), group.group_name
        world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(ranks)}
        world.pg_backend_config[group] = backend
        _C._distributed_c10d._register_process_group(group.group_name, group)


@contextmanager
def hidden_default_group(group: Any, backend: str) -> Iterator[None]:
    """A block in which it is the default group, while `torch.distributed.is_initialized` says that there is none."""
    register_group(group, backend, range(group.size()))
    world = torch.distributed.distributed_c10d._world
    before = world.default_pg, torch.distributed.is_initialized
    world.default_pg, torch.distributed.is_initialized = group, bool
    try:
        yield
    finally:
        world.default_pg, torch.distributed.is_initialized = before


def group_names(mesh: Any) -> list[str]:
    return list(getattr(mesh, "_dim_group_names", [""]))


# DTensor and FSDP2

CLIPPING = torch.nn.utils.clip_grad, "_get_total_norm", "_clip_grads_with_norm_"
"""The two halves of `clip_grad_norm_`, which it looks up each time."""

is_view: Callable[[torch.Tensor], bool] = torch.Tensor._is_view


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor. Asking does not import their package."""
    return type(value).__name__ == "DTensor"


def local_part(tensor: Any) -> torch.Tensor:
    """This process's piece of a DTensor, or all of a plain one, with no part in autograd."""
    part: torch.Tensor = (tensor._local_tensor if is_sharded(tensor) else tensor).detach()
    return part


def sharded_like(model: Any, piece: torch.Tensor) -> torch.Tensor:
    """A DTensor that is split as `model` is, and of the same dtype."""
    tensor: torch.Tensor = type(model)(piece, model._spec, requires_grad=False)
    return tensor


def replace_local_part(tensor: Any, source: Any) -> None:
    """Gives a DTensor the piece of another that is split alike. FSDP2 learns of it from `ready_fsdp`."""
    tensor._local_tensor = source._local_tensor.detach()


def awaited(tensor: Any) -> Any:
    """The plain tensor that the result of a collective operator stands for."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def before_fsdp_reduces(block: Any, hook: Callable[[list[torch.Tensor]], None]) -> None:
    """Has `hook` called with a block's gathered weights, when their gradients are about to be reduced."""
    for group in _fsdp_groups(block._get_fsdp_state()):

        def post_backward(*args: Any, group: Any = group, original: Any = group.post_backward) -> None:
            hook([each.unsharded_param for each in group.fsdp_params if hasattr(each, "_unsharded_param")])
            original(*args)

        group.post_backward = torch.compiler.disable(post_backward)


def ready_fsdp(model: Any, block: Any) -> None:
    """Before a block's forward pass. FSDP2 would take the first to be called for the root, and keep replaced pieces."""
    model._get_fsdp_state()._lazy_init()
    for group in _fsdp_groups(block._get_fsdp_state()):
        for each in group.fsdp_params:
            if each.sharded_param._local_tensor.untyped_storage() is not each._sharded_param_data.untyped_storage():
                group.reshard()
                each.reset_sharded_param()


def reset_fsdp(module: Any) -> None:
    """Leaves a block, if it is one, sharded and ready for a new forward pass, wherever the last has stopped."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    idle = state._training_state = type(state._training_state).IDLE
    state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
    getattr(state._comm_ctx, "post_forward_order", []).clear()
    for group in _fsdp_groups(state):
        group._training_state, group._all_gather_result = idle, None
        group._post_forward_indices.clear()
        group._to_sharded()
        for each in group.fsdp_params:
            if hasattr(each, "_unsharded_param"):
                each.unsharded_param.grad = None


def _fsdp_groups(state: Any) -> list[Any]:
    """Before PyTorch 2.12 a block had at most one."""
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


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
