"""Finding the hooks that others have put on a model."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules


def forward_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """The hooks that run before or after the forward of any of `modules`, the global ones included."""
    tables = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
    tables += [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    return [hook for table in tables for hook in table.values()]


def has_inner_hooks(model: nn.Module) -> bool:
    """Whether someone watches or changes what happens within the model's forward."""
    return bool(foreign_hooks(part for part in model.modules() if part is not model))


def foreign_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """Transformers leaves its own hooks in place. They do nothing unless hidden states are asked for."""
    return [x for x in forward_hooks(modules) if not str(getattr(x, "__module__", "")).startswith("transformers.")]
