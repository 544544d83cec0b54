"""Scoring prediction files, and showing the scores."""

import contextlib
import json
import math
import os
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..errors import FormatError, InputError
from ..utils.settings import check_choice
from ..utils.tables import Table, Tabular
from ..utils.units import show_bytes
from ..utils.versions import require
from . import jsonl, own_tasks
from .corrected import CORRECTED
from .folder import Predictions
from .rules import PUBLISHED, is_truth
from .tasks import OWN_NAME, TASKS

RULES = {"published": PUBLISHED, "corrected": CORRECTED}
VERSION = 1  # Of a record. One without a version, as other harnesses write them, is read as version 1.
_NAME = re.compile(rf"(?:preds|prediction)_({'|'.join(TASKS)})(?:_\d+-\d+)?\.jsonl")


def scored(
    task: str, record: Mapping[str, Any], rules: str, where: str, rule: str | own_tasks.Rule | None = None
) -> dict[str, Any]:
    """`rule` is for a task of the user's own. Without it, the record says how it was scored."""
    if record.get("version", VERSION) != VERSION:
        raise FormatError(
            f"{where} has format version {record['version']!r}, and this release reads "
            f"{VERSION}. Upgrade minference_like."
        )
    prediction, truth = record.get("prediction", record.get("pred")), record.get("ground_truth", record.get("label"))
    if not isinstance(prediction, str) or truth is None:
        raise InputError(
            f"{where}: a record needs text under 'prediction' (or 'pred') and a "
            "'ground_truth' (or 'label'). Fix that line."
        )
    if task not in TASKS:
        rule = rule or str(record.get("rule"))
        function = own_tasks.RULES.get(rule) if isinstance(rule, str) else rule
        given = 0 if record.get("failed") else function(prediction, truth) if function else record.get("score")
        return {**record, "rule": own_tasks.name_of(rule), "score": own_tasks.checked_score(given, where)}
    if not is_truth(task, truth):
        raise InputError(f"{where}: {truth!r:.60} is no ground truth of {task}. Check its type, and the file's name.")
    score = float(RULES[rules][task](prediction, truth))
    return {**record, "prediction": prediction, "ground_truth": truth, "score": score}


def wilson(mean: float, count: int) -> tuple[float, float]:
    """The 95% interval of a share. For scores between 0 and 1 it errs on the wide side."""
    z2 = 1.96**2 / count
    spread = math.sqrt(z2 * mean * (1 - mean) + z2**2 / 4)
    return max(0.0, (mean + z2 / 2 - spread) / (1 + z2)), min(1.0, (mean + z2 / 2 + spread) / (1 + z2))


@dataclass(frozen=True)
class Row:
    """One task of one run. A failed example scores 0, and is left out of time and memory."""

    run: str
    task: str
    records: Sequence[Mapping[str, Any]]

    def _all(self, field: str) -> list[Any]:
        return [r[field] for r in self.records if isinstance(r.get(field), int | float) and not r.get("failed")]

    def _mean(self, field: str) -> float | None:
        return statistics.fmean(values) if (values := self._all(field)) else None

    score = property(lambda self: statistics.fmean(record["score"] for record in self.records))
    low = property(lambda self: wilson(self.score, len(self.records))[0])
    high = property(lambda self: wilson(self.score, len(self.records))[1])
    failed = property(lambda self: sum(bool(record.get("failed")) for record in self.records))
    truncated = property(lambda self: sum(bool(record.get("truncated")) for record in self.records))
    synthetic = property(lambda self: any(record.get("synthetic") for record in self.records))
    rule = property(lambda self: self.records[0].get("rule") if self.task not in TASKS else None)
    label = property(lambda self: self.task + " (synthetic)" * self.synthetic + f" ({self.rule})" * bool(self.rule))
    tokens = property(lambda self: self._mean("tokens"))
    seconds = property(lambda self: self._mean("seconds"))
    density = property(lambda self: self._mean("density"))
    peak_bytes = property(lambda self: max(self._all("peak_bytes"), default=None))


@dataclass(frozen=True, repr=False)
class Results(Tabular):
    rows: Sequence[Row]
    rules: str = "published"
    folder: Path | None = None

    @property
    def scores(self) -> dict[str, float]:
        """By task, for one run."""
        return {row.task: row.score for row in self.rows}

    def table(self) -> Table:
        def shown(value: float | None, form: str) -> str:
            return "-" if value is None else format(value, form)

        score = "score" if self.rules == "published" else f"score ({self.rules} rules)"
        rows = [
            (
                row.label,
                row.run,
                f"{100 * row.score:.2f}",
                f"{100 * row.low:.0f}-{100 * row.high:.0f}",
                len(row.records),
                row.failed,
                row.truncated,
                shown(row.tokens, ",.0f"),
                shown(row.seconds, ".1f"),
                show_bytes(row.peak_bytes) if row.peak_bytes else "-",
                shown(row.density, ".2f"),
            )
            for row in self.rows
        ]
        return Table(rows, ("task", "run", score, "95%", "n", "failed", "cut", "tokens", "seconds", "peak", "density"))

    def to_dataset(self) -> Any:
        """One row for each example. The ground truth is JSON text, because its type differs between tasks."""
        rows = [
            {
                **record,
                "run": row.run,
                "task": row.task,
                "rules": self.rules,
                "ground_truth": json.dumps(record["ground_truth"]),
            }
            for row in self.rows
            for record in row.records
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        return require("datasets", "eval").Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})


def _task_of(path: Path) -> str | None:
    if (named := _NAME.fullmatch(path.name.lower())) is not None:
        return named[1]
    with contextlib.suppress(InputError, StopIteration):  # The records of a user's own task name their rule.
        if (named := re.fullmatch(rf"prediction_({OWN_NAME})\.jsonl", path.name)) and "rule" in next(jsonl.read(path))[
            1
        ]:
            return named[1]
    return None


def _records(path: Path, task: str, rules: str) -> list[dict[str, Any]]:
    """In a run of ours that was interrupted, retries count once and the parts of other processes count too."""
    if (
        path.is_file()
        and path == (own := Predictions(path.parent, task)).path
        and (path.parent / "settings.json").exists()
    ):
        return [scored(task, record, rules, f"{path}, id {index}") for index, record in own.read().items()]
    return [scored(task, record, rules, f"{path}, line {number}") for number, record in jsonl.read(path)]


def score_file(path: str | os.PathLike[str], rules: str = "published") -> Row:
    check_choice("rules", rules, RULES)
    if not (task := _task_of(Path(path))):
        raise InputError(
            f"Cannot tell the task of {path}. Name it preds_<task>.jsonl or prediction_<task>.jsonl, "
            f"for one of {', '.join(TASKS)}."
        )
    if not (records := _records(Path(path), task, rules)):
        raise InputError(f"{path} has no predictions. Run the task first.")
    return Row(os.fspath(path), task, records)


def compare(folders: Iterable[str | os.PathLike[str]] | str | os.PathLike[str], rules: str = "published") -> Results:
    """Several runs, task by task. A folder that holds no predictions stands for the runs inside it."""
    check_choice("rules", rules, RULES)

    def files(folder: Path) -> list[Path]:
        return sorted(filter(_task_of, folder.glob("*")))

    runs: list[Path] = []
    for folder in map(Path, [folders] if isinstance(folders, str | os.PathLike) else folders):
        if not (found := [folder] if files(folder) else list(filter(files, sorted(folder.glob("*"))))):
            raise InputError(f"There are no prediction files in {folder}. Give the folder of a run, or of several.")
        runs += found
    alike, rows = len({run.resolve().name for run in runs}) < len(runs), []
    own = sorted({str(_task_of(path)) for run in runs for path in files(run)} - TASKS.keys())
    for task, run in product([*TASKS, *own], runs):
        shards = [record for path in files(run) if _task_of(path) == task for record in _records(path, task, rules)]
        by_id = {str(record.get("id", f"place {index}")): record for index, record in enumerate(shards)}
        rows += [Row(str(run) if alike else run.resolve().name, task, list(by_id.values()))] * bool(shards)
    if not rows:
        raise InputError("These runs have no predictions yet. Run a task first.")
    return Results(rows, rules)
