"""Cache layers in a safetensors file, written and read one piece at a time.

Piece p of layer l is the tensors `l.p.0`, `l.p.1`, ..., in the order of `Piece.tensors()`. What else it takes to
rebuild it goes into the JSON that `describe` returns. State s of a recurrent layer is `l.conv.s` and `l.recurrent.s`.
"""

import json
import struct
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..kernels.devices import link_to
from ..kernels.packed import Packed
from ..kernels.pieces import SEGMENT, Piece
from .layer import CacheLayer

_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.uint8: "U8", torch.int64: "I64",
}  # fmt: skip
_LAYOUT = ("bits", "group", "per_channel", "width", "tokens", "skip")


def _pieces(layer: CacheLayer) -> list[Piece]:
    return [part for piece in layer.store.pieces() for part in piece.split(SEGMENT)]


def _layout(x: Tensor | Packed | int) -> Any:
    return x if isinstance(x, int) else {name: getattr(x, name) for name in _LAYOUT} if isinstance(x, Packed) else None


def describe(layer: CacheLayer) -> dict[str, Any]:
    pieces = [{"start": p.start, "keys": _layout(p.keys), "values": _layout(p.stored_values)} for p in _pieces(layer)]
    return {"evicted_at": layer.evicted_at, "row_starts": layer.row_starts, "pieces": pieces}


def named_tensors(layers: dict[int, CacheLayer]) -> Iterator[tuple[str, Tensor]]:
    for index, layer in layers.items():
        layer.store.link.drain()
        for number, piece in enumerate(_pieces(layer)):
            yield from ((f"{index}.{number}.{part}", tensor) for part, tensor in enumerate(piece.tensors()))


def write(file: BinaryIO, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """The safetensors layout. Its library wants every tensor on the host at once, which a long cache cannot afford."""
    header: dict[str, Any] = {"__metadata__": metadata}
    ordered, at = sorted(tensors.items(), key=lambda item: -item[1].element_size()), 0  # Which keeps each aligned.
    for name, tensor in ordered:
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [at, at + tensor.nbytes],
        }
        at += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, tensor in ordered:
        file.write(tensor.contiguous().cpu().flatten().view(torch.uint8).numpy().data)


def restore(
    layer: CacheLayer, index: int, described: dict[str, Any], read: Callable[[str], Tensor], device: torch.device
) -> None:
    """Fill an empty layer whose placement is set, and which computes on `device`."""
    store, pieces = layer.store, []
    for number, entry in enumerate(described["pieces"]):
        names = (f"{index}.{number}.{part}" for part in count())

        def operand(layout: Any, names: Iterator[str] = names) -> Any:
            if isinstance(layout, dict):
                return Packed(read(next(names)), read(next(names)), read(next(names)), **layout)
            return read(next(names)) if layout is None else layout

        piece = Piece(operand(entry["keys"]), operand(entry["values"]), entry["start"], on_host=True)
        pieces.append(piece.map(link_to(device).keep_on_host) if store.on_host else piece)
    store.fill(pieces, device, sealed=True)
    layer.evicted_at, layer.row_starts = described["evicted_at"], described["row_starts"]


def state_tensors(layers: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    for index, layer in layers.items():
        for kind, states in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
            yield from ((f"{index}.{kind}.{number}", x) for number, x in states.items() if x is not None)


def restore_state(layer: Any, index: int, file: Any, length: int, device: torch.device) -> None:
    """Fill an empty recurrent layer from an open safetensors file."""
    names = set(file.keys())
    for number in layer.conv_states:
        if (name := f"{index}.conv.{number}") in names:
            layer.update_conv_state(file.get_tensor(name).to(device), number)
        if (name := f"{index}.recurrent.{number}") in names:
            layer.update_recurrent_state(file.get_tensor(name).to(device), number)
            layer.has_previous_state[number], layer.device = True, device
    if not any(layer.has_previous_state.values()):
        raise KeyError(f"{index}.recurrent.0")
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)
