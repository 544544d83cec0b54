"""Turning a reply's tokens into text as they come, up to a stop string."""

from collections.abc import Sequence
from typing import Any


class ReplyText:
    """Text is held back while it may be half a character, or the start of a stop string.

    Args:
        before: The prompt's last tokens, where the reply continues its text. They decide about a leading space.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), before: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._ids = list(before)
        while self._decoded(self._ids).startswith("\ufffd"):  # Half a character would spoil all bytes that follow it.
            del self._ids[0]
        self._done = len(self._ids)  # So many ids are context, whose text is out.
        self._held = ""
        self.stopped = False

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _new_text(self, is_last: bool) -> str:
        text = self._decoded(self._ids)[len(self._decoded(self._ids[: self._done])) :]
        if not text or (text.endswith("\ufffd") and not is_last):
            return ""
        self._ids = self._ids[self._done :]
        self._done = len(self._ids)
        return text

    def _release(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text) * (not is_last))
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def add(self, token: int) -> str:
        """The text that this token settles."""
        if self._stops and not self._decoded([token]) and self._tokenizer.decode([token]) in self._stops:
            text, self.stopped = self.finish(), True  # It is a special token, whose name the text would not show.
            return text
        self._ids.append(token)
        return self._release(self._new_text(False), False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._new_text(True), True)
