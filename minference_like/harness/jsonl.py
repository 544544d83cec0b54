"""Reading JSON Lines one record at a time."""

import io
import json
import os
from collections.abc import Iterator
from typing import Any

from ..errors import InputError


def read(path: str | os.PathLike[str], drop_unfinished: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
    """(line number, object) for each line that is not blank. With `drop_unfinished`, a cut last line is skipped."""
    try:
        binary = open(path, "rb")  # noqa: SIM115 - closed with the text wrapper
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a .jsonl file.") from None
    encoding = json.detect_encoding(binary.peek(4))
    # Bad bytes are let through as lone surrogates, so that the error can name their line.
    with io.TextIOWrapper(binary, encoding, "surrogateescape" if "8" in encoding else "replace") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            if number == 1 and line.lstrip().startswith("["):
                raise InputError(
                    f"{path}, line 1: this is a JSON array, not JSON Lines. Write one object on each line."
                )
            try:
                line.encode()
                record = json.loads(line.lstrip("\ufeff"))
            except UnicodeError:
                raise InputError(
                    f"{path}, line {number}: this is not {encoding} text. Save the file as UTF-8."
                ) from None
            except json.JSONDecodeError as error:
                if drop_unfinished and not line.endswith("\n"):
                    return
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({error.msg}). Fix or remove that line."
                ) from None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: not a JSON object. Write one object on each line.")
            yield number, record
