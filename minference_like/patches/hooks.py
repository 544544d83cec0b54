"""Finding the hooks that others have put on a model, and the forwards that they have replaced."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

# Transformers leaves its own hooks in place, which do nothing unless hidden states are asked for.
# PyTorch's FLOP counter only notes which module is running.
_IDLE = ("transformers.", "torch.utils.module_tracker")


def forward_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """The hooks that run before or after the forward of any of `modules`, the global ones included."""
    tables = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
    tables += [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    return [hook for table in tables for hook in table.values()]


def has_inner_hooks(model: nn.Module) -> bool:
    """Whether someone watches or changes what happens within the model's forward."""
    return bool(foreign_hooks(part for part in model.modules() if part is not model))


def foreign_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., Any]]:
    """The hooks that may read or change what the modules compute."""
    return [x for x in forward_hooks(modules) if not str(getattr(x, "__module__", "")).startswith(_IDLE)]


def _is_from(package: str, code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(f"{package}.")


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether this instance's forward was replaced, other than by our wrappers and accelerate's placement hook."""
    is_placed = _is_from("accelerate", vars(module).get("_hf_hook"))
    forward = vars(module).get("_old_forward" if is_placed else "forward")
    while isinstance(forward, functools.partial) and _is_from("minference_like", forward.func):
        forward = forward.args[0]
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
