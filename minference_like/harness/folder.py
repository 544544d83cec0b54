"""A run's folder: its settings, and prediction files that survive being killed at any moment."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import FormatError, InputError
from ..utils.files import atomic
from . import jsonl

VERSION = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def _stored(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / "settings.json").exists():
        return None
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        version = stored["version"]
    except (ValueError, KeyError, TypeError):
        raise FormatError(f"{path} is damaged. Restore it, or use another output_dir.") from None
    if version != VERSION:
        raise FormatError(
            f"{path} has format version {version!r}, and this release reads {VERSION}. Upgrade minference_like."
        )
    if not isinstance(stored.get("settings"), dict) or not isinstance(stored.get("versions", []), list):
        raise FormatError(f"{path} lacks its settings. Restore it, or use another output_dir.")
    return dict(stored)


def _without_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != "config"}


def _can_hold(folder: Path, settings: Mapping[str, Any]) -> bool:
    """Only the fields of the config that both have count: a run may predate one, and Transformers may drop one."""
    if (stored := _stored(folder)) is None:
        return not any(folder.glob("prediction_*"))
    then, now = stored["settings"].get("config", {}), settings.get("config", {})
    agree = all(then.get(name, value) == value for name, value in now.items())
    return agree and _without_config(stored["settings"]) == _without_config(settings)


def folder_for(usual: Path, settings: Mapping[str, Any]) -> Path:
    """`usual`, unless it holds a run with other settings or another harness's: then a sibling named for these."""
    sibling, last = (usual.with_name(f"{usual.name}_{digest(x)[:8]}") for x in (_without_config(settings), settings))
    return next((folder for folder in (usual, sibling) if _can_hold(folder, settings)), last)


def write_settings(folder: Path, settings: Mapping[str, Any], versions: Mapping[str, str]) -> None:
    seen = (_stored(folder) or {}).get("versions", [])
    content = {"version": VERSION, "settings": settings, "versions": seen + [versions] * (versions not in seen)}
    with atomic(folder / "settings.json") as file:
        file.write(json.dumps(content, indent=1, ensure_ascii=False).encode())


def write_summary(folder: Path, name: str, task: str, score: float, notes: list[str]) -> None:
    """MInference's summary, with one line for each task however often it is run."""
    path, start = folder / f"{name}_summary.txt", f"{name},{task},"
    lines = (
        [line for line in path.read_text("utf-8").splitlines() if not line.startswith(start)] if path.exists() else []
    )
    lines.append(start + ",".join([f"{100 * score:.2f}", *notes]))
    with atomic(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or use another output_dir.") from None


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


class Predictions:
    """One task's file. Each further process appends to a part of its own, which `gather` folds in."""

    def __init__(self, folder: Path, task: str, process: int = 0) -> None:
        self.path = folder / f"prediction_{task}.jsonl"
        self._own = self.path.with_name(f"{self.path.name}.part{process}") if process else self.path

    def _files(self) -> list[Path]:
        return [*([self.path] if self.path.exists() else []), *sorted(self.path.parent.glob(f"{self.path.name}.part*"))]

    def read(self) -> dict[int, dict[str, Any]]:
        """By id. Where an example failed and was tried again, the success counts."""
        found: dict[int, dict[str, Any]] = {}
        for path in self._files():
            for number, record in jsonl.read(path, drop_unfinished=True):
                if not isinstance(record.get("id"), int):
                    raise FormatError(f"{path}, line {number} has no id. Remove that line, or pass --rewrite.")
                if record["id"] not in found or found[record["id"]].get("failed"):
                    found[record["id"]] = record
        return found

    def gather(self, afresh: bool = False, update: Callable[[Any], Mapping[str, Any]] = dict) -> None:
        """Rewrite the file in order of id, without any half-written line."""
        records = {} if afresh else self.read()
        with atomic(self.path) as file:
            file.writelines(_line(update(records[index])) for index in sorted(records))
        for part in self._files()[1:]:
            part.unlink()

    def append(self, record: Mapping[str, Any]) -> None:
        with self._own.open("ab") as file:
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())
