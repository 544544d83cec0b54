"""Reading text files as people save them."""

from json import detect_encoding  # UTF-8, UTF-16 or UTF-32. It never guesses at a code page.
from pathlib import Path

from ..errors import InputError

MOST_BYTES = 2**28  # About 60 million tokens.
_CONTROLS = frozenset(map(chr, [*range(1, 7), *range(14, 26), *range(28, 32)]))


def read_bytes(path: str | Path) -> bytes:
    """At most one byte more than the limit."""
    try:
        with open(path, "rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from None


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """The file's text with Unix line ends. Empty and binary files are refused."""
    return as_text(read_bytes(path), path, encoding)


def as_text(data: bytes, path: object, encoding: str | None) -> str:
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is larger than 256 MiB, the limit for a text. Split it into smaller files.")
    binary = InputError(f"{path} is a binary file, not text. Convert it first, as pandoc does for Word.")
    if data.startswith((b"%PDF-", b"PK\x03\x04")):
        raise binary
    name = encoding or detect_encoding(data)
    try:
        text = data.decode(name)
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding. Use a name such as utf-8, cp1252 or gb18030.") from None
    except UnicodeError as error:
        if name in ("utf-8", "utf-16-le", "utf-16-be") and b"\0" in data:  # No byte-order mark says that it is text.
            raise binary from None
        raise InputError(
            f"{path} is not valid {name} (byte {getattr(error, 'start', 0)}). Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1252 or --encoding gb18030."
        ) from None
    if text.count("\0") == 1:
        raise InputError(f"{path} has a NUL at character {text.index(chr(0))}, as binary files do. Remove it.")
    if "\0" in text or sum(character in _CONTROLS for character in text[:4096]) > min(len(text), 4096) / 20:
        raise binary
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with some text in it.")
    return text
