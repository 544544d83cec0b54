"""What the user names as a document: text files, PDFs, folders and standard input."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError, warn
from .reading import MOST_BYTES, as_text, read_bytes
from .versions import require


def _some(items: Sequence[object], separator: str = ", ") -> str:
    return separator.join(map(str, items[:5])) + f"{separator}and {len(items) - 5} more" * (len(items) > 5)


def _pdf_text(data: bytes, name: object) -> str:
    reader = require("pypdf", "pdf").PdfReader
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It comments on every quirk that it copes with.
    try:
        pages = [page.extract_text().strip() for page in reader(io.BytesIO(data)).pages]
    except Exception as error:  # A damaged file can make the parser raise nearly anything.
        raise InputError(f"{name} is a damaged or locked PDF ({error}). Save it again without a password.") from None
    if not any(pages):
        raise InputError(f"{name} is a PDF with no text in it, as a scan is. Run OCR on it first, as with ocrmypdf.")
    if blank := [number for number, page in enumerate(pages, 1) if not page]:
        warn(f"{name} has no text on page {_some(blank)}. If those are scans, run OCR on it first.")
    return "\n\n".join(filter(None, pages)).encode(errors="replace").decode()  # A font can map to half a character.


def _text(path: str | Path, encoding: str | None) -> str:
    name = "Standard input" if path == "-" else path
    data = sys.stdin.buffer.read(MOST_BYTES + 1) if path == "-" else read_bytes(path)
    return (
        _pdf_text(data, name)
        if data[:1024].lstrip().startswith(b"%PDF-") and len(data) <= MOST_BYTES
        else as_text(data, name, encoding)
    )


def _in_folder(folder: Path, encoding: str | None, without: str | None) -> Iterator[tuple[str, str]]:
    """Every file that can be read, by its name within the folder. Hidden files and folders are left out."""
    skipped, found, own = [], False, without and Path(without).expanduser().resolve()
    for parent, folders, files in os.walk(folder, onerror=lambda x: skipped.append(f"Cannot list {x.filename}.")):
        folders[:] = sorted(x for x in folders if not x.startswith(".") and Path(parent, x).resolve() != own)
        skipped.extend(f"{Path(parent, x)} is a link to a folder." for x in folders if Path(parent, x).is_symlink())
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            try:
                if not path.is_file():
                    raise InputError(f"{path} is no regular file.")
                text, found = _text(path, encoding), True
            except InputError as error:
                skipped.append(str(error))
            else:
                yield path.relative_to(folder).as_posix(), text
    if not found:
        raise InputError(
            f"There is no text in the folder {folder}. {_some(skipped, ' ') or 'Give one that has files.'}"
        )
    if skipped:
        warn(f"Left out {len(skipped)} of the files in {folder}: {_some(skipped, ' ')}")


def read_sources(paths: Sequence[str], encoding: str | None = None, without: str | None = None) -> str:
    """One text, in which each of several files stands under its name. The folder `without` is never entered."""
    if paths.count("-") > 1:
        raise InputError("Standard input can be read only once. Give - once.")
    if len(paths) == 1 and (paths[0] == "-" or not os.path.isdir(paths[0])):
        return _text(paths[0], encoding)
    parts, size = [], 0
    for path in paths:
        is_folder = path != "-" and os.path.isdir(path)
        for name, text in _in_folder(Path(path), encoding, without) if is_folder else [(path, _text(path, encoding))]:
            name = os.path.join(path, name) if is_folder and len(paths) > 1 else name
            parts.append(f"File {name.encode(errors='replace').decode()}:\n\n{text.rstrip()}")
            if (size := size + len(text)) > MOST_BYTES:
                raise InputError("These files have more than 256 MiB of text, which is the limit. Give fewer.")
    return "\n\n".join(parts)
