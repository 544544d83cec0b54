"""`decode_time`: how long each new token should take on a GPU, modelled from counted bytes and published rates."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..caches.key_index import index_bytes
from ..errors import OptionError
from ..patches.drafting import best_length
from ..patterns.decoding import SparseSteps, Verified
from ..utils.settings import check_number
from ..utils.tables import Table, Tabular
from . import counts
from .cost import layers_of
from .counts import ITEMSIZE, Layer
from .setting import Gpus, Setting

# Of one layer's attention. The search for the best tokens is one op of PyTorch's, which launches about a dozen kernels.
DENSE_LAUNCHES, SPARSE_LAUNCHES, KEEPING_LAUNCHES, SEARCH_LAUNCHES = 1, 11, 3, 11


@dataclass(frozen=True, repr=False)
class ModelledDecoding(Tabular):
    """The result of a model, not of a measurement."""

    gpu: str
    tokens: int
    decode: str  # "dense", "sparse" or "verified".
    stages: dict[str, float]  # Seconds for each new token.

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    @property
    def tokens_per_second(self) -> float:
        return 1 / self.seconds

    def table(self) -> Table:
        rows = [("decoding", f"{self.decode}, after {self.tokens:,} tokens")]
        rows += [(stage, f"{1e3 * seconds:.1f} ms") for stage, seconds in self.stages.items()]
        return Table(
            [*rows, ("tokens a second", f"{self.tokens_per_second:.1f}")], ("modelled, not measured", self.gpu)
        )


def model_launches(layer: Layer) -> float:
    """A decoding step's norms are never fused, and its attention's output needs no copy."""
    return counts.linear(layer, 1).launches + counts.elementwise(layer._replace(fuse=False), 1).launches - 1


def _sparse_bytes(layer: Layer, tokens: int, density: float, on_host: float) -> float:
    """Through the GPU's memory: the copy of the keys, scores written and read, votes searched, and chosen tokens."""
    geometry = layer.shape.geometry
    ranking = tokens * ITEMSIZE * (2 * layer.shape.heads + 5 * geometry.kv_heads)
    return index_bytes(geometry, tokens) + ranking + density * tokens * geometry.token_bytes * (3 + 2 * on_host)


def decode_time(
    config_or_name: Any, tokens: int | str, gpu: Gpus = "h100", reuse: float = 0.5, agreement: float = 0.9,
    **options: Any,
) -> ModelledDecoding:  # fmt: skip
    """Model decoding after one prompt in bf16. It needs no weights and no GPU, and measures nothing.

    Args:
        config_or_name: A config, a model, a folder, a Hub id or a built-in shape, as for `plan`.
        tokens: The prompt's length, such as 131072 or "1M".
        gpu: A name as for `plan`, or a `memory.gpus.Gpu`.
        reuse: The share of a sparse step's tokens that the step before it read too, and that so skip the bus.
        agreement: How often a sparse step chooses the token that a dense one would.
        options: Those of `patch` and `plan`, except `dtype`.

    Example:
        >>> print(ml.decode_time("llama-3-8b-1m", "1M", "h100", decode="sparse"))
    """
    config, checked, rates, memory, *_ = setting = Setting.of(config_or_name, tokens, gpu, options)
    check_number("reuse", reuse, 0, 1)
    check_number("agreement", agreement, 0, 0.999)
    if checked.backend == "torch" or checked.policy.skims or checked.policy.host_attention:
        raise OptionError(
            "Only the Triton back end is modelled, without kv='quest' and without host_attention. Leave those out, or "
            "time the real call."
        )
    if memory.decode == "verified":  # The copy of the keys takes the place of some layers.
        memory = Setting.of(config, tokens, gpu, {**options, "decode": "verified"}).memory
    layers, text = layers_of(config, False, setting.weights), config.get_text_config()
    speed, bus = rates.memory_speed * setting.shards, rates.bus_speed * setting.shards
    elements = sum(layer.active_weights * layer.stored for layer in layers) + text.hidden_size * text.vocab_size
    weights = rates.itemsize * elements / speed
    length, on_host, steps = memory.tokens, memory.host_cache_bytes, checked.decoding

    def step(cache_bytes: float, bus_bytes: float, launches: float) -> Counter[str]:
        launches += sum(map(model_launches, layers))
        times = weights, cache_bytes / speed, bus_bytes / bus, launches * rates.launch_seconds
        stages = dict(zip(("weights", "the cache on the GPU", "the bus", "launches"), times, strict=True))
        if setting.shards > 1:
            stages["between the GPUs"] = setting.exchange_seconds(1, text.hidden_size, len(layers))
        return Counter(stages)

    # Pieces that come from the host are attended to while the next ones are on their way.
    stages, name = step(memory.kv_bytes - on_host, on_host, DENSE_LAUNCHES * len(layers)), "dense"
    if memory.decode != "dense" and isinstance(steps, SparseSteps):
        density, spilled = (
            steps.layout([0], length + 1, checked.dense_below).density(length + 1),
            on_host / memory.kv_bytes,
        )
        ranked = [layer for layer in layers if layer.shape.lossy and layer.shape.heads]
        windows = sum(min(length, x.shape.window) * x.shape.geometry.token_bytes for x in layers if x not in ranked)
        own = windows + sum(_sparse_bytes(layer, length, density, spilled) for layer in ranked)
        sparse = step(
            own * setting.rows * rates.itemsize / ITEMSIZE,
            on_host * density * (1 - reuse),
            len(ranked) * (SPARSE_LAUNCHES + SEARCH_LAUNCHES + KEEPING_LAUNCHES * spilled),
        )
        if density < 1 and isinstance(steps, Verified):
            drafted = best_length(agreement, density, steps.max_draft)
            gained = (1 - agreement ** (drafted + 1)) / (1 - agreement)
            stages, name = Counter({x: (stages[x] + drafted * sparse[x]) / gained for x in stages}), "verified"
        elif density < 1:
            stages, name = sparse, "sparse"
    return ModelledDecoding(rates.name, length, name, dict(stages))
