"""Everything that only a real card can show. Each stage yields records, and needs no network and no weights."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..kernels import devices, engine, library, scores, selfcheck, triton_backend
from ..kernels.engine import Engine
from ..kernels.masks import Mask
from ..kernels.pieces import Piece, Source
from ..kernels.reference import error_bound, reference
from ..kernels.selfcheck import Problem
from ..patches.api import patch, report
from ..patches.compat import CACHE
from ..patterns import Context
from ..patterns.a_shape import AShape
from ..patterns.sparse import Sparse
from ..planner import plan
from ..presets import preset_config
from . import speed
from .speed import Record

_KINDS: tuple[dict[str, Any], ...] = (
    {}, {"padded": True}, {"decoding": True}, {"span": 64}, {"span": 64, "list_per_head": True}, {"span": 1},
    {"bits": 8, "span": 64}, {"bits": 4, "decoding": True},
)  # fmt: skip


@dataclass(frozen=True)
class Card:
    """With `small`, the same stages run on toy sizes, which a CPU can do."""

    device: torch.device
    small: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cpu" else torch.bfloat16

    @property
    def has_triton(self) -> bool:
        return engine.why_not_triton(self.device, self.dtype) is None

    def kernels(self) -> Iterator[Record]:
        """Every kernel against float64."""
        for dtype in dict.fromkeys((self.dtype, torch.float16)):
            group, width = (1, 32) if self.small else (8, 128)
            problems = [Problem(self.device, dtype, group, width, width, **kind) for kind in _KINDS]
            if not self.small:
                problems += [
                    Problem(self.device, dtype, 7, 96, 80),
                    Problem(self.device, dtype, 20, 576, 512, decoding=True),
                ]
            cases = list(itertools.product(["triton"] * self.has_triton + ["torch"], problems))
            probe = torch.empty(1, group, 1024, width, dtype=dtype, device=self.device)
            cases += itertools.product(library.candidates(probe, width), (problems[0], problems[2]))
            for name, problem in cases:
                yield {"name": name, "problem": str(problem[1:]), "error": engine.failure(name, problem)}
            if self.has_triton:
                yield {
                    "name": "block scores",
                    "problem": str(dtype),
                    "error": scores.failure(self.device, dtype, group, width),
                }

    def large_offsets(self) -> Iterator[Record]:
        """Queries and outputs of more than 2**31 elements. The last head's last rows lie past that."""
        tokens, shape = (512, (2, 1, 16)) if self.small else (2**19 + 2**14, (32, 4, 128))
        q, k, v = speed.random_heads(tokens, shape, self.dtype, self.device)
        selection = AShape(64, 128).select(Context(q, Source([Piece(k, v)]), 0, 1.0, Engine()))
        assert selection is not None
        scale, kernels = shape[2] ** -0.5, Engine("triton" if self.has_triton else "torch")
        out = kernels.attend_piece(q, Piece(k, v), scale, Mask(0, sink=64, local=128), selection.lists[0])[0][
            :, -1:, -32:
        ]
        last, mask = (q[:, -1:, -32:], k[:, -1:], v[:, -1:]), Mask(tokens - 32, sink=64, local=128)
        exact = reference(last[0].double(), last[1].double(), last[2].double(), scale, mask)[0]
        off, bound = float((out - exact).abs().max()), error_bound(exact, reference(*last, scale, mask)[0])
        yield {"elements": q.numel(), "off_by": off, "error": None if off <= bound else f"more than {bound:.2g} off"}

    def offloading(self) -> Iterator[Record]:
        """A small model over several segments, with its cache on the host, against the same with it on the card."""
        config = preset_config(
            "llama-3-8b-1m", num_hidden_layers=2, hidden_size=256, intermediate_size=256, vocab_size=128
        )
        config.num_attention_heads, config.num_key_value_heads = 2, 1
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
            ids = torch.randint(128, (1, 300 if self.small else 70_000))

        def decoded(**options: Any) -> torch.Tensor:
            cache = patch(model, **options)(ids, logits_to_keep=1)[CACHE]
            return model(ids[:, :1], **{CACHE: cache}).logits.float()  # type: ignore[no-any-return]

        expected = decoded()
        for on_cpu in (False, True, None):
            off = float((decoded(kv="offload", kv_kwargs={"host_attention": on_cpu}) - expected).abs().max())
            bound = 8 * torch.finfo(self.dtype).eps * float(expected.abs().max())
            yield {
                "host_attention": on_cpu,
                "off_by": off,
                "error": None if off <= bound else f"more than {bound:.2g} off",
            }

    def tiles(self) -> Iterator[Record]:
        """The last chunk of a long prompt, on each candidate tile."""
        tokens, queries, shape = (256, 64, (2, 1, 32)) if self.small else (2**17, 8192, (32, 4, 128))
        q, k, v = speed.random_heads(tokens, shape, self.dtype, self.device)
        q, piece, mask = q[:, :, -queries:], Piece(k, v), Mask(tokens - queries)
        sparse = Sparse(density=0.1).select(Context(q, Source([piece]), mask.offset, 0.1, Engine())).lists[0]
        for name, blocks in (("dense", None), ("sparse", sparse)) if self.has_triton else ():
            for tile in triton_backend.tiles_for(q, piece, mask, blocks):
                attend = functools.partial(triton_backend.attend, tile=tile)
                error = selfcheck.failure(attend, Problem.of(q, piece, mask, blocks))
                work = functools.partial(attend, q, piece, 0.1, mask, blocks)
                yield {
                    "name": name,
                    "tile": str(tile),
                    "error": error,
                    "seconds": error or devices.seconds(work, self.device),
                }

    def peers(self) -> Iterator[Record]:
        for tokens, flex in ((512, False),) if self.small else ((2**13, False), (2**15, True), (2**17, False)):
            q, k, v = speed.random_heads(tokens, (2, 1, 32) if self.small else (32, 4, 128), self.dtype, self.device)
            for record in speed.attention(q, k, v, runs=3, flex=flex):
                if record["name"] not in ("dense", "a_shape", "sparse") and "error" in record:
                    record["peer_unavailable"] = record.pop("error")
                yield record

    def whole_model(self) -> Iterator[Record]:
        """GLM-4-9B-1M's shape with random weights, which have no attention structure: the densities are fixed."""
        toy = dict(
            num_hidden_layers=2,
            hidden_size=64,
            intermediate_size=64,
            num_attention_heads=4,
            vocab_size=128,
            pad_token_id=0,
        )
        config = preset_config("glm-4-9b-1m", max_position_embeddings=2**21, **(toy if self.small else {}))
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
        short, long = (300, 2500) if self.small else (160_000, 2**20)
        fixed: dict[str, Any] = {"attn": "sparse", "attn_kwargs": {"density": 0.05}}
        patch(model, **fixed)(torch.zeros(1, short // 4, dtype=torch.long, device=self.device), logits_to_keep=1)
        for tokens, options in ((short, {}), (short, fixed), (long, fixed)):
            ids = torch.randint(config.vocab_size, (1, tokens), device=self.device)
            with devices.PeakMemory(self.device) as peak:
                cache = patch(model, progress=False, **options)(ids, logits_to_keep=1)[CACHE]
                step = functools.partial(model, ids[:, :1], **{CACHE: cache})
                first, later = devices.seconds(step, self.device, 1), devices.seconds(step, self.device, 2)
            last, room = report(model), (devices.free_bytes(self.device) or 0) + devices.used_bytes(self.device)
            del cache, step
            planned = plan(config, tokens, room, dtype=self.dtype, **options).device_bytes
            yield {
                "tokens": tokens,
                "attn": options.get("attn", "dense"),
                "fixed_density": last.density,
                "kernels": last.kernels,
                "prefill_seconds": last.seconds,
                "first_step_seconds": first,
                "token_seconds": later,
                "peak_bytes": peak.bytes,
                "planned_bytes": planned,
                "host_cache_bytes": last.cache_host_bytes,
            }


STAGES = ("kernels", "large_offsets", "offloading", "tiles", "whole_model", "peers")
