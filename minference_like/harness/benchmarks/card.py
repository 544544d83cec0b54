"""What only a real GPU can time. Each stage yields records, and needs no network and no weights.

The checks that need a GPU are tests, in tests/test_gpu.py.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ...caches import CACHES
from ...kernels import devices, engine, selfcheck, triton_backend
from ...kernels.engine import Engine
from ...kernels.masks import END, Mask
from ...kernels.paged import PagedPiece
from ...kernels.pieces import Piece, Source, plain
from ...kernels.selfcheck import Problem
from ...memory import usage
from ...memory.cost import prefill_time
from ...memory.gpus import key_of
from ...memory.planner import plan
from ...patches.api import patch, report
from ...patches.compat import CACHE
from ...patterns import Context
from ...patterns.apply import Tally, attend
from ...patterns.pages import PagedPrefill, PromptChunk
from ...patterns.sparse import PRESETS, Sparse
from ...utils.presets import preset_config
from . import captured, decoding, speed
from .speed import Record

_TOY = dict(
    num_hidden_layers=2, hidden_size=64, intermediate_size=64, num_attention_heads=8, vocab_size=128, pad_token_id=0
)


@dataclass(frozen=True)
class Card:
    """With `small`, the same stages run on toy sizes, which a CPU can do."""

    device: torch.device
    small: bool
    heads: captured.Heads | None = None  # Real ones, for the stage "captured".
    gpu: str | None = None  # The cost model's name for this GPU, if it is not found from the driver's.

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cpu" else torch.bfloat16

    @property
    def has_triton(self) -> bool:
        return engine.why_not_triton(self.device, self.dtype) is None

    def tiles(self) -> Iterator[Record]:
        """The last chunk of a long prompt, on each candidate tile."""
        tokens, queries, shape = (256, 64, (2, 1, 32)) if self.small else (2**17, 8192, (32, 4, 128))
        q, k, v = speed.random_heads(tokens, shape, self.dtype, self.device)
        q, piece, mask = q[:, :, -queries:], Piece(k, v), Mask(tokens - queries)
        sparse = Sparse(density=0.1).select(Context(q, Source([piece]), mask.offset, 0.1, Engine())).lists[0]
        for name, blocks in (("dense", None), ("sparse", sparse)) if self.has_triton else ():
            for tile in triton_backend.tiles_for(q, piece, mask, blocks):
                kernel = functools.partial(triton_backend.attend, tile=tile)
                error = selfcheck.failure(kernel, Problem.of(q, piece, mask, blocks))
                work = functools.partial(kernel, q, piece, 0.1, mask, blocks)
                yield {
                    "name": name,
                    "tile": str(tile),
                    "error": error,
                    "seconds": error or devices.seconds(work, self.device),
                }

    def paged(self) -> Iterator[Record]:
        """The last chunk of a long prompt on shuffled pages, as in vLLM, beside the same keys in one tensor."""
        tokens, queries, shape = (512, 64, (2, 1, 32)) if self.small else (2**17, 8192, (32, 8, 128))
        q, k, v = speed.random_heads(tokens, shape, self.dtype, self.device)
        q, offset, kernels, pages = q[:, :, -queries:], tokens - queries, Engine(), PagedPiece.scattered(k, v, 64)
        pools, chunk = (plain(pages.keys), plain(pages.values)), PromptChunk(pages.table[0], offset, tokens, END)
        for name in PRESETS:
            pattern, context = Sparse(name), Context(q, Source([Piece(k, v)]), offset, 0.1, kernels)
            prefill = PagedPrefill(pattern, len(pools[0]), 64, self.device)
            prefill.attend("layer", chunk, prefill.plan(chunk), q, *pools, 0.1, kernels)  # It makes the outlines.
            on_pages = functools.partial(prefill.attend, "layer", chunk, prefill.plan(chunk), q, *pools, 0.1, kernels)
            tensor = devices.seconds(functools.partial(attend, pattern, context, Tally()), self.device)
            paged = devices.seconds(on_pages, self.device)
            yield {"name": name, "tokens": tokens, "seconds": paged, "over_one_tensor": paged / tensor}

    def peers(self) -> Iterator[Record]:
        for tokens, flex in ((512, False),) if self.small else ((2**13, False), (2**15, True), (2**17, False)):
            q, k, v = speed.random_heads(tokens, (2, 1, 32) if self.small else (32, 4, 128), self.dtype, self.device)
            for record in speed.attention(q, k, v, runs=3, flex=flex):
                if record["name"] not in ("dense", "a_shape", "sparse") and "error" in record:
                    record["peer_unavailable"] = record.pop("error")
                yield record

    def captured(self) -> Iterator[Record]:
        """Real heads, which have the structure that random ones lack."""
        if self.heads is None:
            yield {"skipped": "no heads were given; write some with eval/capture.py and pass --captured"}
            return
        q, k, v = (x.to(self.device) for x in self.heads)
        if self.has_triton:
            yield from captured.agreement(captured.Heads(q, k, v))
        if not self.small:
            yield from speed.attention(q, k, v, runs=3, flex=False, patterns={name: Sparse(name) for name in PRESETS})

    def packed(self) -> Iterator[Record]:
        """One query over a quantised layer, beside the exact layer and a plain copy of it."""
        tokens, shape = (128, (2, 1, 64)) if self.small else (2**20, (32, 8, 128))
        q = speed.random_heads(1, shape, self.dtype, self.device)[0]
        _, k, v = speed.random_heads(tokens, (1, *shape[1:]), self.dtype, self.device)
        spare, mask = torch.empty_like(k), Mask(tokens - 1)
        yield {"name": "copy", "gb_per_second": 2 * k.nbytes / self._often(lambda: spare.copy_(k)) / 1e9}
        for name in ("auto", "int8", "fp8", "int4", "kivi") if self.has_triton else ():
            policy = CACHES[name]()
            piece = policy.store(Piece(k, v))
            seconds = self._often(functools.partial(Engine().attend_piece, q, piece, 0.1, mask))
            yield {
                "name": name,
                "seconds": seconds,
                "gb_per_second": sum(x.nbytes for x in piece.tensors()) / seconds / 1e9,
            }

    def _often(self, work: Callable[[], object]) -> float:
        """The time of one of many calls in a row, so that starting the first does not count."""
        calls = 1 if self.small else 20
        return devices.seconds(lambda: [work() for _ in range(calls)], self.device) / calls

    def decoding(self) -> Iterator[Record]:
        """Random keys and weights. They time a step truly, but say nothing of how many drafts real text accepts."""
        config, model = self._model("llama-3-8b-1m")
        short, long = (2100, 2200) if self.small else (2**17, 2**20)
        beside_peers = [*decoding.PEERS, *(name for name in decoding.METHODS if name != "verified")]
        for tokens, names in (
            (short, beside_peers),
            (long, ["dense", "sparse", "sparse-static", "verified", "int4-static"]),
        ):
            ids = torch.randint(config.vocab_size, (1, tokens + 1), device=self.device)
            _, k, v = speed.random_heads(
                tokens, (1, config.num_key_value_heads, config.head_dim), self.dtype, self.device
            )
            sizes = (3, 1) if self.small else (48, 1, 1.5)
            yield from decoding.race(model, ids, lambda _, k=k, v=v: (k, v), names, *sizes)  # type: ignore[misc]

    def _model(self, shape: str) -> tuple[Any, Any]:
        config = preset_config(shape, max_position_embeddings=2**21, **(_TOY if self.small else {}))
        with self.device:
            return config, AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()

    def _prompts(self, shape: str, cases: list[tuple[int, dict[str, Any]]]) -> Iterator[Record]:
        config, model = self._model(shape)
        gpu = self.gpu or (key_of(torch.cuda.get_device_name(self.device)) if self.device.type == "cuda" else None)
        for tokens, options in cases:
            ids = torch.randint(config.vocab_size, (1, tokens), device=self.device)
            patch(model, progress=False, **options)
            self._warm_up(config, ids, options)
            with usage.PeakMemory(self.device) as peak:
                began = time.perf_counter()
                cache = model(ids, logits_to_keep=1)[CACHE]
                call_seconds = time.perf_counter() - began
                step = functools.partial(model, ids[:, :1], **{CACHE: cache})
                first, later = devices.seconds(step, self.device, 1), devices.seconds(step, self.device, 2)
            last, room = report(model), (usage.free_bytes(self.device) or 0) + usage.used_bytes(self.device)
            del cache, step
            density = last.density if options else None
            yield {
                "shape": shape,
                "tokens": tokens,
                "options": options,
                "density": last.density,
                "work": last.work,
                "kernels": last.kernels,
                "prefill_seconds": last.seconds,
                "modelled_prefill_seconds": gpu and prefill_time(config, tokens, gpu, density, **options).seconds,
                "planning_and_pinning_seconds": call_seconds - last.seconds,
                "first_step_seconds": first,
                "token_seconds": later,
                "peak_bytes": peak.bytes,
                "planned_bytes": plan(config, tokens, room, dtype=self.dtype, **options).device_bytes,
                "host_cache_bytes": last.cache_host_bytes,
            }

    def _warm_up(self, config: Any, ids: torch.Tensor, options: dict[str, Any]) -> None:
        """One layer over the whole prompt compiles and tunes every kernel that the timed call will use."""
        config = copy.deepcopy(config)
        config.num_hidden_layers = 1
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
        patch(model, progress=False, **options)(ids, logits_to_keep=1, use_cache=False)

    def whole_model(self) -> Iterator[Record]:
        """Random weights attend almost evenly, so a preset reads as much as its cap allows, which is its worst case."""
        short, long = (300, 2500) if self.small else (160_000, 2**20)
        sparse: dict[str, Any] = {"attn": "sparse"}
        yield from self._prompts("glm-4-9b-1m", [(short, {}), (short, sparse), (long, sparse)])
        yield from self._prompts("llama-3-8b-1m", [(long, sparse)])


CHECKS = ("kernels", "split_keys", "large_offsets", "offloading", "logits", "graphs")  # Tests of these names.
STAGES = (*CHECKS, "captured", "tiles", "paged", "packed", "whole_model", "decoding", "peers")
