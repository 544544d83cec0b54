"""What a check found, and the setting that it recommends."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ...utils.tables import Table, Tabular
from ...utils.units import show_bytes
from ..benchmarks.long_prompt import CODES

MOST_EXTRA_NATS = 0.5  # Codes that are still found, but have become this much less likely, count as not kept.
_LEAST_RETRIEVAL = 0.25  # Of the exact model. With less, there is too little to lose.
_CLEARLY_LESS = 0.9  # Of the exact setting's time or memory. One timing cannot show a smaller gain.
_NO_FIGURE: Any = None
_CANNOT_JUDGE = "Even the exact model finds few codes here, so no lossy setting is recommended. Go by KL."


def name_of(options: dict[str, Any]) -> str:
    """The keywords of `patch`, without what is the default."""
    defaults = {"attn": "dense", "kv": "auto", "decode": "auto"}
    words = []
    for key, value in options.items():
        if key.endswith("_kwargs"):
            words += [f"{name}={str(x)[-40:]}" for name, x in (value or {}).items()]
        elif value != defaults.get(key):
            words.append(f"{key}={value}")
    return " ".join(words) or "exact"


@dataclass(frozen=True)
class Row:
    """One setting. If it could not run, `error` says why, and it has no figures."""

    options: dict[str, Any]  # For `patch`.
    kl: float = _NO_FIGURE  # From the exact model's predictions, in nats for each token of the text.
    agreement: float = _NO_FIGURE  # The share of those tokens at which both have the same top token.
    retrieval: float = _NO_FIGURE  # The share of the planted codes that greedy decoding gives whole.
    extra_nats: float = _NO_FIGURE  # The mean rise in the loss on a code.
    work: float = _NO_FIGURE  # As in `report`.
    cache_bytes: int = _NO_FIGURE
    host_bytes: int = _NO_FIGURE  # The part of the cache that is in host memory.
    prefill_seconds: float = _NO_FIGURE
    tokens_per_second: float = _NO_FIGURE
    seconds: float = _NO_FIGURE  # For the prompt and a short answer.
    error: str | None = None
    inherited: tuple[str, ...] = ()  # Those of `options` that the model had, and that the setting did not name.

    name = property(lambda self: name_of({key: x for key, x in self.options.items() if key not in self.inherited}))
    attn = property(lambda self: self.options.get("attn", "dense"))
    kv = property(lambda self: self.options.get("kv", "auto"))
    decode = property(lambda self: self.options.get("decode", "auto"))


@dataclass(frozen=True, repr=False)
class Check(Tabular, Sequence[Row]):
    """A sequence of the settings' rows. `exact` is what they were compared with."""

    rows: Sequence[Row]
    exact: Row
    tokens: int
    device: str
    notes: Sequence[str] = field(default_factory=tuple)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    @property
    def can_judge(self) -> bool:
        return self.exact.retrieval >= _LEAST_RETRIEVAL

    def keeps_retrieval(self, row: Row) -> bool:
        """Whether it finds as many codes as the exact model, and is nearly as sure of them."""
        if row.error or not (self.can_judge or row is self.exact):
            return False
        return row.retrieval >= self.exact.retrieval and row.extra_nats <= MOST_EXTRA_NATS

    def _least(self, figure: str) -> Row:
        bound = _CLEARLY_LESS * getattr(self.exact, figure)
        better = [row for row in self.rows if self.keeps_retrieval(row) and getattr(row, figure) < bound]
        return min(better, key=lambda row: getattr(row, figure), default=self.exact)

    @property
    def recommended(self) -> Row:
        """The fastest setting that keeps retrieval. It is the exact one unless another saves a tenth of its time."""
        return self._least("seconds")

    @property
    def smallest(self) -> Row:
        """The setting with the smallest cache that keeps retrieval."""
        return self._least("cache_bytes")

    @property
    def shown(self) -> list[Row]:
        """The rows that have figures, the exact one first."""
        return [self.exact, *(row for row in self.rows if row is not self.exact and not row.error)]

    def to_json(self) -> str:
        records = [
            {
                **{name: getattr(row, name) for name in ("name", "attn", "kv", "decode")},
                **asdict(row),
                "tokens": self.tokens,
                "exact_retrieval": self.exact.retrieval,
                "exact_seconds": self.exact.seconds,
                "keeps_retrieval": self.keeps_retrieval(row) if self.can_judge else None,
                "recommended": row is self.recommended,
                "notes": [*self.notes, *[_CANNOT_JUDGE] * (not self.can_judge)],
            }
            for row in self.rows
        ]
        return json.dumps(records, indent=1, default=str)

    def advice(self) -> list[str]:
        def call(row: Row) -> str:
            return f"ml.patch({', '.join(['model', *(f'{key}={x!r}' for key, x in row.options.items())])})"

        lines = [f"{row.name} did not run: {row.error}" for row in self.rows if row.error]
        best, smallest = self.recommended, self.smallest
        if not self.can_judge:
            lines.append(_CANNOT_JUDGE)
        elif best is self.exact:
            lines.append("Recommended: the exact setting. No other keeps retrieval and is a tenth faster.")
        else:
            lines.append(f"Recommended: {call(best)}, which is {self.exact.seconds / best.seconds:.1f} times as fast.")
        if smallest is not self.exact:
            lines.append(f"The smallest cache that keeps retrieval: {call(smallest)}.")
        return lines

    def table(self) -> Table:
        rows = [
            (
                row.name,
                f"{row.kl:.2g}" if row.kl < 1e-3 else f"{row.kl:.4f}",
                f"{row.agreement:.0%}",
                f"{round(row.retrieval * CODES)} of {CODES}",
                f"{row.extra_nats:+.2f}",
                f"{row.work:.2f}",
                show_bytes(row.cache_bytes),
                f"{row.prefill_seconds:.1f} s",
                f"{row.tokens_per_second:.1f}",
                f"{row.seconds:.1f} s",
            )
            for row in self.shown
        ]
        header = ("setting", "KL", "top token", "codes", "extra nats", "work", "cache", "prefill", "tokens/s", "total")
        return Table(
            rows, header, [f"Measured on {self.tokens:,} tokens, on {self.device}.", *self.notes, *self.advice()]
        )
