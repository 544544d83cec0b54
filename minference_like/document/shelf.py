"""`DocumentCache`: a folder of saved documents, found again by their text, model and options."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .. import chat
from ..errors import FormatError, InputError, warn
from ..patches.identity import reading_key
from ..utils.units import parse_bytes, show_bytes
from .reading import Document, check_document, patch_of

DEFAULT_SIZE = "200GiB"
_OURS = "[0-9a-f]" * 64 + ".doc"


class DocumentCache:
    """Reads each text once, however many processes ask for it. The least recently used documents go first.

    Args:
        folder: It is made if need be. Other files in it are neither counted nor touched.
        size: The most that the saved documents may take together, such as "50GiB".

    Example:
        >>> document = ml.DocumentCache("~/.cache/documents").read(model, tokenizer, text)
    """

    def __init__(self, folder: str | os.PathLike[str], size: str | int = DEFAULT_SIZE) -> None:
        if not os.fspath(folder):
            raise InputError("The name of the folder for documents is empty. Give one, or '.' for the current folder.")
        self.folder, self.size = Path(folder).expanduser(), parse_bytes(size)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # A saved document holds its text.
            (self.folder / ".locks").mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep documents in {folder}: {error.strerror}. Give a writable folder.") from None

    def _lock(self, path: Path) -> FileLock:
        """Documents share 256 lock files, which therefore never need to be removed."""
        return FileLock(self.folder / ".locks" / path.name[:2])

    def read(self, model: Any, tokenizer: Any, text: str, system: str | None = None) -> Document:
        """`Document(model, tokenizer, text, system)`, loaded if it is here. If not, it is read and saved."""
        check_document(text, system)
        chat.check_text(text)
        patch = patch_of(model)
        path = self.folder / f"{reading_key(patch, tokenizer, [text.rstrip(), system])}.doc"
        with self._lock(path):  # A second process waits here, and then finds the file.
            if path.exists():
                try:
                    document = Document.load(model, tokenizer, path)
                except FormatError as error:
                    warn(f"Reading the text again, because its saved copy cannot be used: {error}")
                else:
                    with contextlib.suppress(OSError):  # It is another user's.
                        self._keep(path)
                    return document
            document = Document(model, tokenizer, text, system)
            self._save(document, path)
            return document

    def _keep(self, path: Path) -> None:
        """Mark a document as used. The limit may be lower than when it was saved."""
        path.touch()
        if (size := path.stat().st_size) <= self.size:
            return self._trim(self.size - size, path)
        warn(
            f"{path} alone takes {show_bytes(size)}, and its folder may hold {show_bytes(self.size)}. Nothing was "
            "removed. Raise that limit (--cache-size), or remove the file."
        )

    def _save(self, document: Document, path: Path) -> None:
        """A document that cannot be kept can still be asked."""
        if (size := document.file_bytes) > self.size:
            return warn(
                f"The document takes {show_bytes(size)} and its folder may hold {show_bytes(self.size)}, so it is not "
                "kept. Raise that limit (--cache-size), or use kv='int8'."
            )
        try:
            self._trim(self.size - size, path)
            document.save(path)
            self._trim(self.size - path.stat().st_size, path)  # Another process may have saved meanwhile.
        except OSError as error:
            warn(f"The document is not kept: {error}. Make room in {self.folder}, or choose another folder.")

    def _others(self, own: Path) -> Iterator[tuple[float, int, Path]]:
        for path in set(self.folder.glob(_OURS)) - {own}:
            with contextlib.suppress(FileNotFoundError):
                yield (status := path.stat()).st_mtime, status.st_size, path

    def _trim(self, room: int, own: Path) -> None:
        """Remove other documents until they fit in `room`. One that is being loaded or saved is passed over."""

        def remove(path: Path, key: Path) -> bool:
            try:
                with contextlib.nullcontext() if key.name[:2] == own.name[:2] else self._lock(key).acquire(0):
                    path.unlink(missing_ok=True)
            except Timeout:
                return False
            return True

        for left in self.folder.glob(f".{_OURS}.*"):  # A process that was killed while it saved left these.
            remove(left, Path(left.name[1:]))
        found = sorted(self._others(own))
        total = sum(size for _, size, _ in found)
        for _, size, path in found:
            if total > room and remove(path, path):
                total -= size
