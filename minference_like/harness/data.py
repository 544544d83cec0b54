"""The examples of a task: from the Hub, a folder, or records that are already in Python."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import jsonl, own_tasks, prompts
from .rules import is_truth

REPOSITORY = "xinrongzhang2022/InfiniteBench"


def task_file(task: str, data_dir: str | os.PathLike[str] | None) -> Path:
    """The task's file in `data_dir`, else in $MINFERENCE_LIKE_DATA, else from the Hub, which caches whole files."""
    name = f"{task}.jsonl"
    if data_dir is not None:
        if not (path := Path(data_dir, name)).is_file():
            raise InputError(f"There is no {path}. Put the task's file there, or leave out --data_dir to download it.")
        return path
    if (beside := Path(os.environ.get("MINFERENCE_LIKE_DATA", os.devnull), name)).is_file():
        return beside
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, name, repo_type="dataset", endpoint=os.environ.get("HF_ENDPOINT")))
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise InputError(
            f"Cannot download {name} from the data set {REPOSITORY} ({cause}). "
            "Try again, pass --data_dir with the file in it, or use --synthetic."
        ) from error


def _check(task: str, template: str, record: Any, rule: str | own_tasks.Rule | None) -> None:
    if not isinstance(record, Mapping) or not isinstance(record.get("context"), str) or record.get("answer") is None:
        raise InputError("A record needs a text under 'context' and an 'answer'. Check its keys.")
    asked, options = record.get("input") or "", record.get("options") or []
    if not isinstance(options, list) or not all(isinstance(text, str) for text in (asked, *options)):
        raise InputError("'input' must be text, and 'options' a list of texts. Fix the record.")
    if not asked and ("{input}" in template or "{question}" in template):
        raise InputError("There is no question under 'input'. Add one, or use a template without it.")
    try:
        prompts.fill(template, record).encode()
    except UnicodeError as error:
        raise InputError(f"The text holds half a surrogate pair ({error}). Remove that escape.") from None
    if rule is not None and options and "{OPTION_" not in template:
        raise InputError("The template has no place for 'options'. Move them into 'input', or use {OPTION_A} in it.")
    if rule is not None:
        own_tasks.check_answer(rule, record["answer"])
    elif not is_truth(task, prompts.ground_truth(task, record)):
        raise InputError(f"{record['answer']!r:.60} is no answer of {task}. Check its type: numbers and texts differ.")


def examples(
    task: str, template: str, source: Path | Iterable[Mapping[str, Any]], rule: str | own_tasks.Rule | None = None
) -> Iterator[Mapping[str, Any]]:
    """Each record, checked. A file is read directly, because `datasets` changes the types that scoring depends on."""
    if isinstance(source, Path):
        found: Iterable[tuple[str, Any]] = (
            (f"{source}, line {number}", record) for number, record in jsonl.read(source)
        )
    else:
        found = ((f"Record {index} of {task}", record) for index, record in enumerate(source))
    empty = True
    for where, record in found:
        empty = False
        try:
            _check(task, template, record, rule)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        yield record
    if empty:
        raise InputError(
            f"There are no examples in {source if isinstance(source, Path) else 'the data'}. "
            "Give data with at least one record."
        )
