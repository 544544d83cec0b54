"""Where one layer's keys and values are held."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..kernels import devices
from ..kernels.masks import END
from ..kernels.pieces import SEGMENT, Piece, Source, plain
from . import segments
from .base import Policy

SMALL = 1024  # Decoded tokens collect on the GPU up to this many before they become a piece of their own.


class Mark(NamedTuple):
    """A store's tokens from `start` on, as they were before they could be rounded or leave a sliding window."""

    start: int
    sealed: list[Piece]
    tail: Piece | None
    length: int


class Store:
    """Sealed pieces, which never change, followed by a tail on the GPU that new tokens are written to.

    The tail is exact. Sealing hands its tokens to the policy, which may round them, and to the host if `on_host`.
    During a prompt the tail holds the prompt, or `stage` tokens of it where that is too much.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.device = devices.HOST
        self.on_host = False
        self.stage = END
        self.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.clear()  # A store that an earlier release pickled lacks some fields.
        vars(self).update(state)

    def clear(self) -> None:
        self.length = 0
        self.sealed: list[Piece] = []
        self.tail: Piece | None = None  # Longer than what has been written to it.
        self.sent: list[Piece] = []  # Copies of the tail's front, on their way to the host while the layer computes.
        self.valid: Tensor | None = None  # [rows, positions], False on padding, which must not affect rounding.
        self.lent = False  # A caller may hold the tensors, so they are copied before the next write.
        self._summaries: dict[int, dict[str, Any]] = {}

    def summaries(self, row: int) -> dict[str, Any]:
        """Where a policy keeps what it has worked out about a row's tokens. It is emptied when they change."""
        return self._summaries.setdefault(row, {})

    def fill(self, pieces: list[Piece], device: torch.device, sealed: bool) -> None:
        """Hold these tokens in place of all others. Unless `sealed`, they are one piece and become the tail."""
        held = segments.to_card(pieces, devices.link_to(device)) if sealed and not self.on_host else pieces
        self.clear()
        self.sealed, self.tail = (held, None) if sealed else ([], held[0])
        self.length, self.device = pieces[-1].stop, device

    def borrow(self, piece: Piece) -> None:
        """Hold a caller's tensors in place of all others. Rounding waits for a call, which says what is padding."""
        self.fill([piece], plain(piece.keys).device, sealed=False)
        if self.policy.rounds:
            self.lent = True
        else:
            self.seal(as_it_is=True)

    def lend(self) -> Piece | None:
        """All tokens as one piece whose edits count until the next write. None if they are rounded or on the host."""
        pieces = self.pieces()
        if self.policy.rounds or self.on_host or any(piece.on_host for piece in pieces):
            return None
        if len(pieces) > 1:
            self.fill([segments.join(pieces, self.device)], self.device, sealed=False)
        self.lent = True
        return self.pieces()[0]

    def take_back(self) -> None:
        """Stop sharing tensors with a caller."""
        if self.policy.rounds:
            self.seal()
        else:
            self.sealed = [piece if piece.on_host else piece.map(torch.clone) for piece in self.sealed]
            self.tail = self.tail and self.tail.map(torch.clone)
        self._summaries.clear()
        self.lent = False

    def note_padding(self, valid: Tensor | None) -> None:
        self.valid = valid

    def mark(self, whole: bool) -> Mark:
        """What `restore` needs: the tail, or with `whole` every piece. Nothing is copied."""
        start = self.first if whole else self.tail.start if self.tail else self.length
        return Mark(start, list(self.sealed) if whole else [], self.tail, self.length)

    def restore(self, mark: Mark) -> None:
        self.cut_back(mark.start)
        self.sealed, self.tail, self.length = self.sealed + mark.sealed, mark.tail, mark.length

    def place_by(self, policy: Policy) -> None:
        """Change to a policy that would have stored the same tokens."""
        self._summaries.clear()
        self.policy = policy

    def keep_exact(self, tokens: int) -> None:
        """In the coming prompt, seal the tail whenever it has this many tokens."""
        self.stage = tokens

    def leave_in_stages(self, tokens: int) -> None:
        """Send the rest of this prompt to the host, this many tokens at a time."""
        self.on_host, self.stage = True, tokens

    @property
    def rows(self) -> int:
        piece = self.tail or (self.sealed[0] if self.sealed else None)
        return piece.keys.shape[0] if piece else 0

    @property
    def link(self) -> devices.Link:
        return devices.link_to(self.device)

    @property
    def first(self) -> int:
        """The earliest position still held."""
        return self.sealed[0].start if self.sealed else self.tail.start if self.tail else self.length

    @property
    def dtype(self) -> torch.dtype | None:
        """Of the keys that are held, or stand behind their codes."""
        piece = self.tail or (self.sealed[0] if self.sealed else None)
        return piece.tensors()[-1].dtype if piece else None

    def pieces(self) -> list[Piece]:
        if self.tail is None or self.tail.start == self.length:
            return list(self.sealed)
        return [*self.sealed, self.tail.cut(0, self.length)]

    def source(self) -> Source:
        return Source(self.pieces(), self.link if self.sealed else None)

    def held_bytes(self, on_host: bool) -> int:
        pieces = [*self.sealed, *self.sent, *([self.tail] if self.tail else [])]
        storages = (x.untyped_storage() for piece in pieces if piece.on_host == on_host for x in piece.tensors())
        return sum({id(storage): storage.nbytes() for storage in list(storages)}.values())

    def write(self, new: Piece, row: int, batch: int, until: int) -> None:
        """Put `new` at its positions, from `row` on, with room up to position `until`. Writing twice does no harm."""
        if self.lent:
            self.take_back()
        tail = self.tail
        held = tail or (self.sealed[-1] if self.sealed else new)
        if held.keys.shape[1::2] != new.keys.shape[1::2]:
            raise InputError(
                f"The cache has KV heads and widths of {tuple(held.keys.shape[1::2])}, and the model of "
                f"{tuple(new.keys.shape[1::2])}. Pass this model's cache."
            )
        frozen = tail is not None and plain(tail.keys).is_inference() and not torch.is_inference_mode_enabled()
        if tail is None or new.stop > tail.stop or frozen:
            self.length, self.device = new.start, plain(new.keys).device
            tail = self._grow(new, batch, max(new.tokens, min(until - new.start, self.stage)))
        at = new.start - tail.start
        for buffer, part in zip(tail.tensors(), new.tensors(), strict=True):
            buffer[row : row + part.shape[0], :, at : at + new.tokens] = part
        self.length = new.stop

    def _grow(self, like: Piece, batch: int, tokens: int) -> Piece:
        held = self.length - self.tail.start if self.tail else 0
        if self.policy.rounds or held >= min(self.stage, SMALL if self.on_host else SEGMENT):
            self.seal(send_from=SMALL if self.stage == END else 0)
        old = self.tail.cut(0, self.length) if self.tail and self.tail.start < self.length else None
        start = old.start if old else self.length
        size = self.length - start + tokens + self.policy.headroom(self.length + tokens)
        tail = replace(like.map(lambda x: x.new_empty(batch, x.shape[1], size, x.shape[3])), start=start)
        if old:
            for buffer, part in zip(tail.tensors(), old.tensors(), strict=True):
                buffer[:, :, : old.tokens] = part
        self._drop_copies(0)
        self.tail = tail
        return tail

    def send_ahead(self) -> None:
        """Start copying out the whole segments that are finished, while later chunks compute."""
        if self.on_host and self.tail and not (self.policy.rounds or self.policy.evicts):
            size = segments.segment_tokens(self.tail)
            while (start := self.sent[-1].stop if self.sent else self.tail.start) + size <= self.length:
                self.sent += segments.to_host(self.tail.cut(start, start + size), self.link)

    def _drop_copies(self, position: int) -> None:
        if self.sent:
            self.link.join()
            self.sent = [piece for piece in self.sent if piece.stop <= position]

    def _stored(self, piece: Piece) -> Piece:
        if self.valid is None:
            return self.policy.store(piece)
        valid = self.valid[:, piece.start : piece.stop].to(self.device)
        return self.policy.store_padded(piece, F.pad(valid, (0, piece.tokens - valid.shape[1]), value=True))

    def seal(self, send_from: int = 0, as_it_is: bool = False) -> None:
        """Seal what the policy lets go of, or all of the tail `as_it_is`. If this fails, nothing has changed."""
        sealed, rest = list(self.sealed), None
        if self.tail:
            start = self.sent[-1].stop if self.sent else self.tail.start
            stop = self.length if as_it_is else start + self.policy.storable(self.length - start)
            sealed += self.sent
            if stop > start:
                piece = self.tail.cut(start, stop)
                piece = piece if as_it_is else self._stored(piece)
                last = sealed[-1] if sealed and self.policy.rounds and not as_it_is else None
                if (
                    last
                    and not last.on_host
                    and max(last.tokens, piece.tokens) < SMALL
                    and segments.joinable(last, piece)
                ):
                    piece = segments.join([sealed.pop(), piece], self.device)
                sealed.append(piece)
            if stop < self.length:
                rest = self.tail.cut(stop, self.length).map(lambda x: x.clone(memory_format=torch.contiguous_format))
        if self.on_host and sum(piece.tokens for piece in sealed if not piece.on_host) >= send_from:
            try:
                sealed = [part for piece in sealed for part in segments.to_host(piece, self.link)]
            finally:
                self.link.join()
        self.sealed, self.tail, self.sent = sealed, rest, []

    def end_prompt(self) -> None:
        """Give up the exact copy on the GPU, unless that is how this layer is kept."""
        if self.on_host or self.policy.rounds:
            self.seal()
        self.stage = END

    def move(self, on_host: bool) -> None:
        if on_host and not self.on_host:
            self.on_host = True
            self.seal()
        elif self.on_host and not on_host:
            self.sealed, self.on_host = segments.to_card(self.sealed, self.link), False

    def cut_back(self, length: int) -> None:
        """Forget the positions from `length` on."""
        self._drop_copies(length)
        self._summaries.clear()
        if self.tail and length <= self.tail.start:
            self.tail = None
        self.sealed = [piece.cut(0, length) for piece in self.sealed if piece.start < length]
        self.length = length

    def drop_before(self, position: int) -> None:
        """Forget the earliest positions, once there are enough of them to be worth a copy."""
        if position - self.first < self.policy.headroom(self.length - position):
            return

        def remainder(piece: Piece) -> Piece:
            if piece.on_host and piece.start < position:
                self.link.drain()
            return piece.cut(position, END).map(torch.clone) if piece.start < position else piece

        kept = [remainder(piece) for piece in self.pieces() if piece.stop > position]
        self._drop_copies(0)
        self.tail = kept.pop() if kept and self.tail and self.tail.start < self.length else None
        self.sealed = kept

    def change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        self.link.drain()
        self._drop_copies(0)
        self._summaries.clear()
        sealed = [x.map(change).map(self.link.keep_on_host) if x.on_host else x.map(change) for x in self.sealed]
        valid = None if self.valid is None else change(self.valid)
        self.sealed, self.tail, self.valid = sealed, self.tail and self.tail.map(change), valid
