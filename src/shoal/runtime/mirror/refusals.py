"""What is said about a value that cannot be sent."""

import torch


def cannot_send(label: str, value: object, error: Exception) -> str:
    """The message, with the fix that suits the value."""
    if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
        return (
            f"`{label}` belongs to a lazy module and has no values yet, so each replica would initialise it "
            "differently. Call the model on one batch before the first strategy.run."
        )
    if type(value).__module__.startswith(("torch.jit", "torch.export", "torch._C", "torch._ops", "torch._subclasses")):
        fix = "A scripted, traced or exported model cannot be mirrored: use the eager one, or torch.compile."
    else:
        fix = (
            "Keep progress bars, log writers, files and locks outside the step: return what they need from it, "
            "and use them after strategy.run."
        )
    kind = type(value).__name__
    return f"The step refers to `{label}`, which cannot be sent to the other replicas ({kind}: {error}). {fix}"


def has_diverged(label: str) -> str:
    """The message for a change that the script derived from state that each replica keeps for itself."""
    return (
        f"Steps have left a different value in `{label}` on each replica, and the script sees only the first "
        "replica's. Outside strategy.run it can be cleared, or filled with a constant. Make any other change, "
        "such as detach(), inside strategy.run."
    )
