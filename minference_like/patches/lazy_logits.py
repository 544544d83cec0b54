"""A tensor of logits that computes only the rows that are asked for."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_DESCRIBE = frozenset(
    [
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "element_size",
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "stride",
        "__len__",
        "__hash__",
        "shape",
        "ndim",
        "dtype",
        "device",
        "layout",
        "requires_grad",
        "grad_fn",
        "grad",
        "is_leaf",
        "is_cuda",
        "is_cpu",
        "is_xpu",
        "is_mps",
        "is_meta",
        "is_sparse",
        "is_nested",
        "is_quantized",
        "itemsize",
        "nbytes",
        "_version",
    ]
)
_CONVERT = frozenset(["to", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach", "contiguous"])


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def _is_basic(item: Any) -> bool:
    return isinstance(item, slice) or type(item) is int


class LazyLogits(Tensor):
    """[batch, tokens, vocabulary].

    Indexing runs the head on those tokens alone; anything else builds the whole, once.
    """

    _hidden: Tensor | None
    _head: Callable[[Tensor], Tensor]
    _check: Callable[[], None]
    _step: int
    _whole: Tensor | None
    _handed_out: list[tuple[Any, Callable[[], Tensor | None]]]

    @staticmethod
    def __new__(
        cls, hidden: Tensor, head: Callable[[Tensor], Tensor], check: Callable[[], None], like: Tensor, step: int
    ) -> "LazyLogits":
        """`head` takes up to `step` tokens of `hidden`, and gives logits of the width, dtype and device of `like`."""
        self = Tensor._make_wrapper_subclass(
            cls, (*hidden.shape[:2], like.shape[-1]), dtype=like.dtype, device=like.device
        )
        self._hidden, self._head, self._step, self._whole, self._handed_out = hidden, head, step, None, []
        self._check = check  # Raises if `head` is no longer what it was.
        return self

    def _compute(self, hidden: Tensor) -> Tensor:
        self._check()
        rows = hidden.reshape(1, -1, hidden.shape[-1])
        with torch.inference_mode(False):  # So that a write to the result shows in its version.
            out = torch.empty(*hidden.shape[:-1], self.shape[-1], dtype=self.dtype, device=self.device)
        flat = out.data.view(-1, self.shape[-1])
        for start in range(0, rows.shape[1], self._step):
            flat[start : start + self._step] = self._head(rows[:, start : start + self._step])[0]
        return out

    def materialise(self) -> Tensor:
        """All logits, as a plain tensor."""
        if self._whole is None:
            assert self._hidden is not None
            whole = self._compute(self._hidden)
            for index, rows in self._written():
                whole[index] = rows
            self._whole, self._hidden, self._handed_out = whole, None, []
            del self._head, self._check  # They hold the hidden states.
        return self._whole

    def _written(self) -> list[tuple[Any, Tensor]]:
        """A slice of real logits is a view, so a write to rows that we handed out must show in the whole."""
        alive = [(index, rows) for index, get in self._handed_out if (rows := get()) is not None]
        return [(index, rows) for index, rows in alive if rows._version]

    def _index(self, index: Any) -> Tensor:
        items = index if isinstance(index, tuple) else (index,)
        if sum(item is Ellipsis for item in items) == 1 and all(item is Ellipsis or _is_basic(item) for item in items):
            at = items.index(Ellipsis)
            items = (*items[:at], *[slice(None)] * (4 - len(items)), *items[at + 1 :])
        tokens, words = items[:2], items[2:]
        odd = any(item is None or item is Ellipsis or isinstance(item, bool) for item in items)
        masks = any(torch.as_tensor(item).dtype == torch.bool for item in tokens if not odd and not _is_basic(item))
        if (
            self._hidden is None
            or odd
            or self._written()
            or (masks and words)
            or words[1:]
            or not all(map(_is_basic, words))
        ):
            return self.materialise()[index]
        hidden = self._hidden[tree_map_only(Tensor, lambda x: x.to(self._hidden.device), tokens)]  # type: ignore[union-attr]
        if hidden.shape[-1] != self._hidden.shape[-1] or hidden.numel() == self._hidden.numel():
            return self.materialise()[index]
        rows = self._compute(hidden)
        if all(map(_is_basic, tokens)):  # Only the newest is kept alive: a loop over slices must not collect them all.
            earlier = [(at, weakref.ref(kept)) for at, get in self._handed_out if (kept := get()) is not None]
            self._handed_out = [*earlier, (tokens, lambda: rows)]
        return rows[(..., *words)] if words else rows

    def _convert(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        assert self._hidden is not None
        probe = torch.empty(0, 0, self.shape[-1], dtype=self.dtype, device=self.device)
        like, head = func(probe, *args, **kwargs), self._head
        if (like.dtype, like.device) == (self.dtype, self.device) and not kwargs.get("copy"):
            return self
        return LazyLogits(self._hidden, lambda rows: head(rows).to(like), self._check, like, self._step)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, self = _name(func), kwargs or {}, args[0] if args else None
        if isinstance(self, cls):
            if name in _DESCRIBE and self._whole is None:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name == "__hash__":
                return id(self)
            if name == "__getitem__":
                return self._index(args[1])
            if name in _CONVERT and self._whole is None and not self._written():
                return self._convert(func, args[1:], kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.materialise, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialise().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.materialise(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._whole is not None:
            return repr(self._whole)
        return f"LazyLogits(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"
