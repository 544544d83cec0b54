"""`Chat`: a conversation about a document."""

import threading
from typing import TYPE_CHECKING, Any

from .. import chat
from ..caches.forks import fork
from ..errors import InputError

if TYPE_CHECKING:
    from .reading import Document, Reply

_ANY_REPLIES = ("A", "(1")  # What the next prompt shares under both does not depend on how the reply begins.


class Chat:
    """Each message sees the document and the conversation so far. `Document.chat` makes one.

    It shares the document's cache without copying it. A message costs itself and the reply before it.

    Attributes:
        history: The messages and replies so far, as dicts of "role" and "content", without the document's text.
            It may be edited, after which the conversation is read again, though never the document.
    """

    def __init__(self, document: "Document") -> None:
        self.document, self._lock = document, threading.Lock()
        self.history: list[dict[str, str]] = []
        self._cache: Any = None
        self._cached: list[int] = []  # The tokens in `_cache` after the document's.

    def __repr__(self) -> str:
        return f"Chat({self.document.tokens:,} tokens and {len(self.history)} messages)"

    def _ids(self, messages: list[dict[str, str]]) -> list[int]:
        return self.document._turn.rest(self.document.tokenizer, messages[0]["content"], messages[1:])

    def _lasting(self, messages: list[dict[str, str]], ids: list[int]) -> int:
        """How many of `ids` the next prompt will begin with. Templates rewrite a reply's opening once it is past."""
        sequels = ([{"role": "assistant", "content": x}, {"role": "user", "content": "A"}] for x in _ANY_REPLIES)
        return chat.shared_start([ids[:-1], *(self._ids(messages + sequel) for sequel in sequels)])

    def _check_history(self) -> None:
        for index, entry in enumerate(self.history):
            if not (isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("role", "content"))):
                raise InputError(f"history[{index}] is {entry!r:.60}. Give a dict with a 'role' and a 'content' text.")
        if self.history and (role := self.history[0]["role"]) != "user":
            raise InputError(
                f"history begins with the role {role!r}, but its first message ends the user's turn that holds the "
                "document. Begin with a user's message, and give a system message to Document."
            )

    def send(self, message: str, max_new_tokens: int = 256, **options: Any) -> str:
        """The reply, with the options of `Document.ask`. If it fails, the history is as it was."""
        return self.reply(message, max_new_tokens, **options).answer

    def reply(self, message: str, max_new_tokens: int = 256, **options: Any) -> "Reply":
        """`send`, with what it cost."""
        document = self.document
        document._check_question(message, max_new_tokens, options)
        with self._lock:
            self._check_history()
            messages = [*self.history, {"role": "user", "content": message}]
            ids = self._ids(messages)
            if self._cache is None or ids[:-1][: len(self._cached)] != self._cached:
                with document._lock:
                    self._cache, self._cached = fork(document._cache), []
            reused, lasting = document.tokens + len(self._cached), self._lasting(messages, ids)
            if lasting > len(self._cached):
                cache, self._cache = self._cache, None  # An interruption must not part it from `_cached`.
                document._read(cache, ids[len(self._cached) : lasting], max_new_tokens)
                self._cached, self._cache = ids[:lasting], cache
            reply = document._generate(self._cache, ids, max_new_tokens, options)
            self.history[:] = [*messages, {"role": "assistant", "content": reply.answer}]
            return reply._replace(cached_tokens=reused)
