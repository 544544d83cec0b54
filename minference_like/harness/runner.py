"""`evaluate`: running a model over tasks, in a way that can be killed and resumed."""

import contextlib
import functools
import importlib.metadata
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .. import __version__, chat
from ..checkpoints import weights_digest
from ..errors import DoesNotFitError, InputError, OptionError, warn
from ..files import atomic
from ..kernels import devices
from ..patches.api import find_patch, report
from ..patches.progress import bar
from ..patterns import PATTERNS
from ..settings import check_choice, check_int, option_names
from . import data, prompts, results, synthetic
from .folder import Predictions, digest, folder_for, write_settings
from .processes import Processes
from .results import Results, Row
from .rules import rouge
from .tasks import TASKS, choose

Records = Iterable[Mapping[str, Any]]


@dataclass
class Evaluation:
    """What to run. Making one checks every option and finds the data, all before a model is needed."""

    tasks: str | Iterable[str]
    output_dir: str | os.PathLike[str] = "results"
    max_seq_length: int = 100_000  # Prompt plus new tokens. Negative: never cut.
    num_eval_examples: int = -1  # The first so many; -1 is all.
    start_example_id: int = 0
    max_new_tokens: int | None = None  # In place of each task's own.
    data_dir: str | os.PathLike[str] | None = None
    dataset: Records | Mapping[str, Records] | None = (
        None  # A `datasets.Dataset` or other records, or one for each task.
    )
    synthetic: bool = False
    seed: int = 0
    templates: str | os.PathLike[str] | Mapping[str, str] | None = None
    rules: str = "published"
    rewrite: bool = False
    verbose: bool = False
    progress: bool = True
    _sources: dict[str, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.tasks, self._templates = choose(self.tasks, self.synthetic), prompts.read_templates(self.templates)
        check_choice("rules", self.rules, results.RULES)
        check_int("start_example_id", self.start_example_id, 0)
        if self.num_eval_examples != -1:
            check_int("num_eval_examples", self.num_eval_examples, self.start_example_id + 1)
        if self.synthetic or not isinstance(self.max_seq_length, int) or self.max_seq_length >= 0:
            check_int("max_seq_length", self.max_seq_length, 4)
        if self.max_new_tokens is not None:
            check_int("max_new_tokens", self.max_new_tokens, 1)
        if self.synthetic + (self.data_dir is not None) + (self.dataset is not None) > 1:
            raise OptionError(
                "synthetic, data_dir and dataset each say where the examples come from. Pass only one of them."
            )
        if self.seed and not self.synthetic:
            raise OptionError("seed decides only the synthetic examples. Add --synthetic, or leave it out.")
        if "longbook_sum_eng" in self.tasks:
            rouge()
        if self.dataset is not None:
            given = self.dataset if isinstance(self.dataset, Mapping) else {self.tasks[0]: self.dataset}
            if missing := [task for task in self.tasks if task not in given]:
                raise OptionError(
                    f"dataset has no records for {missing[0]}. Pass a dict from each task to its records."
                )
            self._sources = {task: list(x) if isinstance(x, Iterator) else x for task, x in given.items()}
        elif not self.synthetic:
            self._sources = {task: data.task_file(task, self.data_dir) for task in self.tasks}
        for task in () if self.synthetic else self.tasks:
            next(data.examples(task, self._templates[task], self._sources[task]))
        self._new_tokens = {task: self._room_to_answer(task) for task in self.tasks}

    def _room_to_answer(self, task: str) -> int:
        wanted = self.max_new_tokens or TASKS[task].max_new_tokens
        if not 0 < self.max_seq_length <= wanted + 1:
            return wanted
        fewer = min(500, self.max_seq_length // 2)
        warn(f"{task}'s {wanted} new tokens leave no room in max_seq_length={self.max_seq_length}, so it gets {fewer}.")
        return fewer

    def _budget(self, task: str) -> int | None:
        return self.max_seq_length - self._new_tokens[task] if self.max_seq_length > 0 else None

    def _examples(self, task: str, tokenizer: Any) -> Iterator[tuple[int, Callable[[], Mapping[str, Any]], str]]:
        """(id, a way to get the record, a digest of it) for the examples that were asked for."""
        stop, template = None if self.num_eval_examples == -1 else self.num_eval_examples, self._templates[task]
        if not self.synthetic:
            for index, record in islice(
                enumerate(data.examples(task, template, self._sources[task])), self.start_example_id, stop
            ):
                content = [record.get(name) for name in ("context", "input", "answer", "options")]
                yield index, functools.partial(dict, record), digest(content)
            return

        def tokens(record: Mapping[str, Any]) -> int:
            return len(prompts.encode(tokenizer, template, record))

        for index in range(self.start_example_id, stop or synthetic.COUNT):
            yield (
                index,
                functools.partial(synthetic.example, task, index, self.seed, self._budget(task) or 0, tokens),
                "",
            )

    def _settings(self, model: Any, tokenizer: Any) -> dict[str, Any]:
        """Everything that a prediction depends on, but for its record."""
        name, patch, method = model.config.name_or_path, find_patch(model), None
        if patch is not None:
            options = patch.options
            method = {
                "pattern": repr(options.pattern),
                "cache": repr(options.policy),
                "digest": digest(asdict(options.pattern)),
            }
            method |= {"dense_below": str(options.dense_below), "chunk_size": str(options.chunk_size)}
        generation = {
            key: x for key, x in model.generation_config.to_diff_dict().items() if key != "transformers_version"
        }
        return {
            "model": os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name,
            "weights": weights_digest(model),
            "positions": digest([getattr(model.config, key, None) for key in ("rope_parameters", "sliding_window")]),
            "dtype": str(model.dtype),
            "method": method,
            "max_seq_length": self.max_seq_length,
            "max_new_tokens": self.max_new_tokens,
            "decoding": {
                "greedy": True,
                "stop_ids": chat.stop_ids(model, tokenizer),
                "generation_config": digest(generation),
            },
            "chat_turn": [tokenizer.decode(part) for part in chat.user_turn(tokenizer)],
            "synthetic_seed": self.seed if self.synthetic else None,
            "templates": self._templates,
        }

    def _predict(self, model: Any, tokenizer: Any, task: str, record: Mapping[str, Any]) -> dict[str, Any]:
        whole = prompts.encode(tokenizer, self._templates[task], record)
        ids, prediction, failed, began = prompts.cut_middle(whole, self._budget(task)), "", None, time.perf_counter()
        if self.verbose:
            print(f"{tokenizer.decode(ids[:100])}\n[...]\n{tokenizer.decode(ids[-100:])}", file=sys.stderr)
        with devices.PeakMemory(model.device) as peak:
            try:
                prediction = chat.generate(model, tokenizer, ids, self._new_tokens[task], num_beams=1)
            except (RuntimeError, MemoryError) as error:
                if not (isinstance(error, DoesNotFitError) or devices.is_out_of_memory(error)):
                    raise
                failed = str(error)
        if failed:
            devices.release(model.device)
        return {
            "prediction": prediction, "ground_truth": prompts.ground_truth(task, record), "tokens": len(ids),
            "original_tokens": len(whole), "truncated": len(ids) < len(whole), "max_new_tokens": self._new_tokens[task],
            "seconds": time.perf_counter() - began, "peak_bytes": peak.bytes,
            "density": None if failed else report(model).density if find_patch(model) else 1.0,
            "failed": failed, "synthetic": self.synthetic, "version": results.VERSION,
        }  # fmt: skip

    def _run_task(self, model: Any, tokenizer: Any, task: str, file: Predictions, team: Processes) -> list[int]:
        done, asked, scores = file.read(), [], []
        team.wait()  # Nobody appends until all have read.
        stop = self.num_eval_examples if self.num_eval_examples > 0 else synthetic.COUNT if self.synthetic else None
        total, label = stop and stop - self.start_example_id, task + " (synthetic)" * self.synthetic
        with bar(total=total, desc=label, unit=" examples", disable=bool(team.index) or not self.progress) as shown:
            for index, get, content in self._examples(task, tokenizer):
                asked.append(index)
                record = done.get(index)
                if record and record.get("example") != content:
                    raise InputError(
                        f"Example {index} of {task} has changed since {file.path} was written. Pass --rewrite, or another output_dir."
                    )
                if (not record or record.get("failed")) and index % team.count == team.index:
                    record = {"id": index, **self._predict(model, tokenizer, task, get()), "example": content}
                    file.append(record)
                if record:
                    scores.append(results.scored(task, record, self.rules, f"Example {index} of {task}")["score"])
                    shown.set_postfix_str(
                        f"score {100 * statistics.fmean(scores):.1f} ({self.rules} rules)", refresh=False
                    )
                shown.update()
        if not asked:
            raise OptionError(
                f"{task} has no example from start_example_id={self.start_example_id} on. Pass a lower one."
            )
        return asked

    def run(self, model: Any, tokenizer: Any, name: str | None = None) -> Results:
        """`name` is the run's folder, by default `<model>_<pattern>`."""
        team, settings, rows = Processes(), self._settings(model, tokenizer), []
        usual = Path(self.output_dir, name := name or _default_name(model, settings["model"]))
        folder = folder_for(usual, settings)
        team.wait()
        with contextlib.nullcontext() if team.index else _claimed(folder):
            if not team.index:
                if folder != usual:
                    print(f"{usual} holds a run with other settings, so this one is in {folder}.", file=sys.stderr)
                write_settings(folder, settings, _versions())
            for task in self.tasks:
                file = Predictions(folder, task, team.index)
                if not team.index:
                    file.gather(afresh=self.rewrite)
                team.wait()
                asked = self._run_task(model, tokenizer, task, file, team)
                team.wait()
                if not team.index:
                    file.gather()
                team.wait()
                found = file.read()
                rows.append(
                    Row(folder.name, task, [results.scored(task, found[i], self.rules, str(file.path)) for i in asked])
                )
                if not team.index:
                    _summarise(folder / f"{name}_summary.txt", name, rows[-1], self.rules)
        return Results(rows, self.rules, folder)


def _default_name(model: Any, model_name: str) -> str:
    patch = find_patch(model)
    kinds = {kind: name for name, kind in PATTERNS.items()}
    return f"{model_name.split('/')[-1] or 'model'}_{'hf' if patch is None else kinds.get(type(patch.options.pattern), 'custom')}"


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or use another output_dir.") from None


def _versions() -> dict[str, str]:
    return {
        "minference_like": __version__,
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers")},
    }


def _summarise(path: Path, name: str, row: Row, rules: str) -> None:
    """MInference's summary, with one line for each task however often it is run."""
    notes = (
        ["synthetic"] * row.synthetic
        + [f"{rules} rules"] * (rules != "published")
        + [f"{row.failed} failed"] * bool(row.failed)
    )
    start, earlier = f"{name},{row.task},", path.read_text("utf-8").splitlines() if path.exists() else []
    lines = [line for line in earlier if not line.startswith(start)] + [
        start + ",".join([f"{100 * row.score:.2f}", *notes])
    ]
    with atomic(path) as file:
        file.write("".join(f"{line}\n" for line in lines).encode())


def evaluate(model: Any, tokenizer: Any, tasks: str | Iterable[str], **options: Any) -> Results:
    """Run InfiniteBench tasks on a stock or patched model, resuming an earlier run. `options` are `Evaluation`'s fields."""
    if unknown := options.keys() - option_names(Evaluation):
        raise OptionError(
            f"There is no option {unknown.pop()!r}. The options are {', '.join(option_names(Evaluation))}."
        )
    return Evaluation(tasks, **options).run(model, tokenizer)
