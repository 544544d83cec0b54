"""Fused norms and activations for long prompts. Each module is compared with its own forward before it is replaced.

An RMS norm becomes PyTorch's fused kernel, which needs no compiling. An MLP's own forward goes through `torch.compile`,
which fuses its activation. That takes seconds, so it happens only with `fuse=True`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import NumericsError, warn
from ..kernels import devices
from .call import CURRENT
from .hooks import forward_hooks
from .state import Patch

Fused = Callable[[Any, Tensor], Tensor]
_SAMPLE = 64  # Tokens on which a module is compared.


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


@functools.cache
def _compiled(kind: Any) -> Fused:
    """The weights are inputs of the graph, so all layers share it. It rounds where the module itself does."""
    return torch.compile(kind.forward, dynamic=True, fullgraph=True, options={"emulate_precision_casts": True})


def _compiled_mlp(mlp: Any, x: Tensor) -> Tensor:
    return _compiled(type(mlp))(mlp, x)  # type: ignore[arg-type]


def _is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and all(hasattr(module, x) for x in ("weight", "variance_epsilon"))


def _is_plain_mlp(module: nn.Module) -> bool:
    """A compiled graph would miss later changes to hooks, adapters and quantised layers, so it must hold none."""
    if not type(module).__name__.endswith("MLP") or forward_hooks(module.children()):
        return False
    return all(
        (type(part) is nn.Linear or not part._modules and not part._parameters and not part._buffers)
        and all(type(weight) is nn.Parameter for weight in part.parameters())
        and "forward" not in vars(part)
        for part in module.children()
    )


def _compare(original: Callable[[Tensor], Tensor], fused: Fused, module: nn.Module, x: Tensor) -> None:
    """On the last tokens of a real input."""
    sample = x[:, -_SAMPLE:].clone()
    expected, found = original(sample), fused(module, sample)
    rounding = 4 * torch.finfo(expected.dtype).eps * expected.abs().amax(-1, keepdim=True)
    if (
        found.dtype != expected.dtype
        or (((found - expected).abs() > rounding) | (found.isnan() ^ expected.isnan())).any()
    ):
        raise NumericsError("its result differs from the module's own")


def _forward(
    original: Callable[..., Any], patch: Patch, module: nn.Module, fused: Fused, *args: Any, **kwargs: Any
) -> Any:
    call = patch.traced or CURRENT.get()
    if call is None or not call.is_prompt or call.patch is not patch or kwargs or len(args) != 1:
        return original(*args, **kwargs)
    (x,) = args
    if fused is _rms_norm:
        plain = type(module.weight) is nn.Parameter or devices.is_fake(x)
        applies = (patch.options.fuse or x.is_cuda) and plain and x.dtype == module.weight.dtype
    else:
        applies = _is_plain_mlp(module) and not devices.is_fake(x)
    key, long = (module, x.device, x.dtype), x.dim() >= 3 and x.shape[1] >= _SAMPLE
    if not (applies and long and patch.fused.get(key, True)) or torch.is_autocast_enabled(x.device.type):
        return original(x)
    try:
        if key not in patch.fused and not devices.is_fake(x):
            _compare(original, fused, module, x)
        result = fused(module, x)
    except Exception as error:  # Compilers fail with types of their own, and may do so on any new kind of input.
        if devices.is_out_of_memory(error):
            raise
        if not any(type(other) is type(module) and not sound for (other, *_), sound in patch.fused.items()):
            reason = f"{type(error).__name__}: {str(error).strip()[:200]}"
            warn(f"{type(module).__name__} runs unfused ({reason}). Patch with fuse=False to avoid this warning.")
        patch.fused[key] = False
        return original(x)
    patch.fused[key] = True
    call.engine.used.add("fused-norm" if fused is _rms_norm else "compiled-mlp")
    return result


def install(patch: Patch) -> None:
    """Wrap the modules that can be fused. One whose forward another library has replaced is left to that library."""
    for layer in patch.spec.modules if patch.options.fuse is not False else ():
        for module in layer.modules():
            if "forward" in vars(module) and "_old_forward" not in vars(module):  # The latter is accelerate's hook.
                continue
            if _is_rms_norm(module):
                patch.undo.wrap(module, _forward, patch, module, _rms_norm)
            elif patch.options.fuse and _is_plain_mlp(module):
                patch.undo.wrap(module, _forward, patch, module, _compiled_mlp)
