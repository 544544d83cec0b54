"""Soft-capping inside Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def soft_cap(x, cap):
    """`cap * tanh(x / cap)`. Near zero a series stands in, because the quotient loses its digits there."""
    z = x / cap
    fade, square = tl.exp(-2 * tl.abs(z)), z * z
    far = tl.where(z < 0, -cap, cap) * (1 - fade) / (1 + fade)
    return tl.where(square < 0.04, x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))), far)
