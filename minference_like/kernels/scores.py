"""Estimating how much attention each block of queries pays to each block of keys.

A key block's outline is its mean key followed by a spread for each channel. A query scores it as
q . mean + |q| . spread, and takes a softmax over the blocks up to its own. A query block's estimate is the mean of the
squared shares, which lets one query that needs a block outweigh many that do not. The scores of single queries exist
only a tile at a time.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from . import devices
from .engine import Engine
from .masks import BLOCK, cdiv
from .merge import wide
from .triton_backend import on_device_of, power_of_two

_SCORES = {"cpu": 2**19}  # Held at once: on a CPU, few enough to stay in its cache.


def _table(q: Tensor, outlines: Tensor, offset: int) -> Tensor:
    return q.new_zeros(*q.shape[:2], cdiv(offset % BLOCK + q.shape[2], BLOCK), outlines.shape[2], dtype=torch.float32)


def torch_mass(q: Tensor, outlines: Tensor, scale: float, offset: int) -> Tensor:
    (batch, heads, queries, width), mass = q.shape, _table(q, outlines, offset)
    keys, first, at = outlines.to(wide(q.dtype)) * scale, offset // BLOCK, 0
    most = max(1, _SCORES.get(q.device.type, 2**26) // (batch * heads * BLOCK * outlines.shape[2]))
    while at < queries:  # A run of whole query blocks, or one short block.
        rows = min(BLOCK - (offset + at) % BLOCK, queries - at)
        count = min(most, (queries - at) // BLOCK) if rows == BLOCK else 1
        own = (offset + at) // BLOCK
        seen = min(own + count, outlines.shape[2])
        part = q[:, :, at : at + count * rows].to(keys.dtype).reshape(batch, outlines.shape[1], -1, width)
        scores = (torch.cat([part, part.abs()], -1) @ keys[:, :, :seen].mT).view(batch, heads, count, rows, seen)
        if seen > own + 1:
            future = torch.ones(count, seen - own, dtype=torch.bool, device=q.device).triu(1)
            scores[..., own:].masked_fill_(future[:, None], -torch.inf)
        mass[:, :, own - first : own - first + count, :seen] = scores.softmax(-1).square_().mean(3)
        at += count * rows
    return mass


def arguments(q: Tensor, outlines: Tensor, mass: Tensor, scale: float, offset: int) -> tuple[list[Any], dict[str, int]]:
    """The kernel's parameters in order, and its launch options."""
    width, small = q.shape[3], q.shape[3] * q.element_size() <= 256
    sizes = (q.shape[2], offset, outlines.shape[2], *q.stride()[:3], *outlines.stride()[:3])
    constants = (
        q.shape[1] // outlines.shape[1],
        width,
        min(power_of_two(width), 128 if small else 64),
        BLOCK,
        32 if small else 16,
    )
    return [q, outlines, mass, scale * math.log2(math.e), *sizes, *constants], {
        "num_warps": 4,
        "num_stages": 2 if small else 1,
    }


@torch.library.custom_op("minference_like::block_mass", mutates_args=("mass",))
def launch(q: Tensor, outlines: Tensor, mass: Tensor, scale: float, offset: int) -> None:
    from .triton_scores import mass_kernel

    parameters, options = arguments(q, outlines, mass, scale, offset)
    with on_device_of(q):
        mass_kernel[mass.shape[2], mass.shape[1], mass.shape[0]](*parameters, **options)


launch.register_fake(lambda *arguments: None)


def triton_mass(q: Tensor, outlines: Tensor, scale: float, offset: int) -> Tensor:
    mass = _table(q, outlines, offset)
    launch(q, outlines, mass, scale, offset)
    return mass


@functools.cache
def failure(device: torch.device, dtype: torch.dtype, group: int, width: int) -> str | None:
    """Why the Triton kernel cannot be trusted with such heads, or None if it can."""
    generator = torch.Generator().manual_seed(0)
    q, outlines = (
        torch.randn(1, *size, generator=generator).to(dtype) for size in ((2 * group, 150, width), (2, 150, 2 * width))
    )
    expected = torch_mass(q.double(), outlines.double(), width**-0.5, 5000)
    try:
        found = triton_mass(q.to(device), outlines.to(device), width**-0.5, 5000).cpu()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers and drivers each fail with types of their own.
        return f"block scoring raised {type(error).__name__}: {str(error).strip()[-200:]}"
    return (
        None if torch.allclose(found, expected, rtol=1e-2, atol=1e-9) else "its block scores are wrong on a test input"
    )


def block_mass(engine: Engine, q: Tensor, outlines: Tensor, scale: float, offset: int) -> Tensor:
    """[batch, heads, query blocks, key blocks]: mean squared shares, in fp32."""
    width = q.shape[3]
    if engine.backend(q.device, q.dtype, width, min(width, 512)) == "triton":
        reason = (
            failure(q.device, q.dtype, q.shape[1] // outlines.shape[1], width)
            if devices.is_real_card(q.device)
            else None
        )
        if reason is None:
            return triton_mass(q, outlines, scale, offset)
        engine.distrust("triton", q.device, reason)
    return torch_mass(q, outlines, scale, offset)
