"""MInference's pattern files: a list with one object per layer, from query head to `[kind, a, b, score]`.

That list is format 1. It has no room for a version, so a search writes the version and its prompt's length beside it,
to `<file>.meta`. A file with nothing beside it is format 1.
"""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import FormatError
from ..utils.files import atomic
from ..utils.reading import read_text

VERSION = 1
KINDS = ("vertical_and_slash", "stream_llm", "block_sparse")
Heads = list[dict[int, tuple[str, int, int]]]


def parse(layers: Any, name: object = "best_pattern") -> Heads:
    if not isinstance(layers, list | tuple) or not layers or not all(isinstance(layer, dict) for layer in layers):
        raise FormatError(f"{name} is not a pattern file. It must be a JSON list with one object for each layer.")
    for index, layer in enumerate(layers):
        for head, entry in layer.items():
            sound = isinstance(entry, list | tuple) and len(entry) >= 3 and entry[0] in KINDS and str(head).isdecimal()
            if not (sound and all(isinstance(n, int | float) and n >= 0 and n % 1 == 0 for n in entry[1:3])):
                raise FormatError(
                    f"{name}: layer {index}, head {head!r} is {entry!r}. Write [kind, a, b, score] under a head's "
                    f"number, with whole numbers a and b and a kind from {', '.join(KINDS)}."
                )
    return [{int(head): (entry[0], int(entry[1]), int(entry[2])) for head, entry in layer.items()} for layer in layers]


def _json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(read_text(Path(path)))
    except json.JSONDecodeError as error:
        raise FormatError(
            f"{path} is not valid JSON at line {error.lineno}: {error.msg}. Fix it, or search again."
        ) from None


def read(path: str | os.PathLike[str]) -> Heads:
    meta = _json(f"{path}.meta") if os.path.exists(f"{path}.meta") else {"version": VERSION}
    if not isinstance(meta, dict) or meta.get("version") != VERSION:
        raise FormatError(f"{path}.meta names a format other than version {VERSION}. Upgrade minference_like.")
    return parse(_json(path), path)


def write(path: str | os.PathLike[str], layers: list[dict[str, list[Any]]], prompt_tokens: int) -> None:
    for target, content in ((f"{path}.meta", {"version": VERSION, "prompt_tokens": prompt_tokens}), (path, layers)):
        with atomic(target) as file:
            file.write(json.dumps(content).encode())
