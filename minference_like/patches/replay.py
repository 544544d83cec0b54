"""Under `generate`, the steps on a static cache replay as one CUDA graph. Recording it takes as long as one step."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..caches.state import CacheState
from ..errors import warn
from ..kernels import devices
from ..memory.placement import device_of
from . import refusals
from .hooks import has_inner_hooks
from .spec import rope_types
from .state import Patch


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def why_not_replayed(patch: Patch, state: CacheState) -> str | None:
    """After a first step, which has placed the layers."""
    spec, stores = patch.spec, [layer.store for layer in state.attention.values()]
    if not getattr(spec.top, "_can_compile_fullgraph", False) or {"dynamic", "longrope"} & rope_types(spec):
        return "this model's step waits for the host"
    if len({x.device for x in spec.top.parameters()} | {device_of(x) for x in spec.modules}) > 1:
        return "the model is on several devices"
    if has_inner_hooks(spec.top):
        return "a graph would skip the model's hooks"
    if any(piece.on_host and "columns" not in store.prepared for store in stores for piece in store.sealed):
        return "dense steps copy part of the cache from the host"
    if any(getattr(x, "table", True) is None for store in stores for x in store.prepared.values()):
        return "sparse steps wait for the host without Triton, or without pinned memory"
    return None


class Replay:
    """The first step prepares the cache, the second warms a stream up, and the third is recorded and checked."""

    def __init__(self) -> None:
        self.tokens, self.steps, self.refused = 0, 0, False
        self.prepared: list[object] = []
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: dict[str, Any] = {}
        self.output: Any = None

    def _is_like_recording(self, state: CacheState, kwargs: dict[str, Any]) -> bool:
        def alike(a: Any, b: Any) -> bool:
            return a.shape == b.shape if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b

        stores = zip(self.prepared, (layer.store for layer in state.attention.values()), strict=False)
        unmoved = all(store.prepared is known and not store.lent for known, store in stores)
        return unmoved and kwargs.keys() == self.inputs.keys() and all(alike(kwargs[x], self.inputs[x]) for x in kwargs)

    def _check_room(self, state: CacheState) -> None:
        """A replayed step cannot raise."""
        assert state.generation is not None and state.generation.prompt_length is not None
        self.tokens += 1
        if state.generation.prompt_length + self.tokens > state.capacity:
            raise refusals.cache_is_full(state.capacity)

    def _refuse(self, reason: str) -> None:
        self.refused, self.graph = True, None
        warn(
            f"The static cache's steps are not replayed as a CUDA graph, because {reason}. They give the same tokens. "
            "Pass disable_compile=True, or leave the static cache out, to avoid this warning."
        )

    def _warm_up(self, forward: Callable[..., Any]) -> Any:
        """Recording a step that waits for the host would fail, and PyTorch does not always recover from that."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = forward(**self.inputs)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        if any("called a synchronizing" in str(each.message) for each in caught):
            self._refuse("this model's step waits for the host")
        return output

    def _record(self, forward: Callable[..., Any]) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.output = forward(**self.inputs)
        finally:
            graph.capture_end()
        self.graph = graph

    def _agrees(self, forward: Callable[..., Any], state: CacheState) -> bool:
        """Take the step both ways, and go back after each."""
        assert self.graph is not None and state.counters is not None
        expected = forward(**self.inputs).logits
        state.counters.sub_(1)
        self.graph.replay()
        state.counters.sub_(1)
        rounding = 4 * torch.finfo(expected.dtype).eps * expected.abs().max()
        return bool(((self.output.logits - expected).abs() <= rounding).all())

    def __call__(self, forward: Callable[..., Any], patch: Patch, state: CacheState, kwargs: dict[str, Any]) -> Any:
        device = next(iter(state.attention.values())).store.device
        if self.refused or device.type != "cuda" or not devices.is_real_card(device):
            return forward(**kwargs)
        if not self._is_like_recording(state, kwargs):
            self.steps, self.graph = 0, None
        self.steps += 1
        self._check_room(state)
        if self.steps == 1:
            self.inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in kwargs.items()}
            output = forward(**kwargs)
            self.prepared = [layer.store.prepared for layer in state.attention.values()]
            if reason := why_not_replayed(patch, state):
                self._refuse(reason)
            return output
        for name, x in kwargs.items():
            if isinstance(x, Tensor):
                self.inputs[name].copy_(x)
        if self.graph is None:
            main, side = torch.cuda.current_stream(device), _stream(device)
            side.wait_stream(main)
            try:
                with torch.cuda.stream(side):
                    if self.steps == 2:
                        return self._warm_up(forward)
                    self._record(forward)
            except RuntimeError as error:
                if self.steps == 2:
                    raise
                self._refuse(
                    "memory is short" if devices.is_out_of_memory(error) else f"recording failed ({str(error)[:150]})"
                )
                return forward(**kwargs)
            finally:
                main.wait_stream(side)
            if not self._agrees(forward, state):
                self._refuse("its replay gave other logits than the step itself")
                return forward(**kwargs)
        assert self.graph is not None
        self.graph.replay()
        return type(self.output)(**{name: x.clone() if isinstance(x, Tensor) else x for name, x in self.output.items()})
