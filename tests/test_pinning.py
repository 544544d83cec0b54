"""Pinned host memory, on a double that keeps freed blocks and hands them out by size, as PyTorch's allocator does."""

import weakref
from collections import Counter

import pytest
import torch
from support import cache_of, close, pair, prompt

import minference_like as ml
from minference_like.caches import CACHES, Geometry, segments, store
from minference_like.kernels import devices, pinned
from minference_like.memory import usage

pytestmark = pytest.mark.cpu


class Allocator(pinned.PinnedMemory):
    def __init__(self):
        super().__init__()
        self.free, self.pins, self.bytes = Counter(), 0, 0

    def allocate(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        size = 2 ** (tensor.nbytes - 1).bit_length()
        if self.free[size]:
            self.free[size] -= 1
        else:
            self.pins, self.bytes = self.pins + 1, self.bytes + size
        weakref.finalize(tensor.untyped_storage(), self.free.update, [size])
        return tensor

    def free_unused(self):
        self.bytes -= sum(self.free.elements())
        self.free.clear()


@pytest.fixture
def allocator(monkeypatch):
    for module in (store, segments):
        monkeypatch.setattr(module, "SEGMENT", 256)
    monkeypatch.setattr(pinned, "MEMORY", Allocator())
    monkeypatch.setattr(devices.Link, "pins", True)
    monkeypatch.setattr(usage, "can_spill", lambda device: True)
    return pinned.MEMORY


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"kv": "offload"}),
        ("deepseek_v3", {"kv": "offload"}),
        ("llama", {"kv": "int4", "kv_kwargs": {"offload": True}}),
    ],
)
def test_everything_is_pinned_before_the_first_layer_and_kept_for_the_next_prompt(allocator, family, options):
    stock, ours = pair(family, chunk_size=128, **options)
    at_first_layer = []
    ours.model.layers[0].register_forward_pre_hook(lambda *_: at_first_layer.append(allocator.pins))
    for _ in range(2):
        close(ours(prompt(900), logits_to_keep=1).logits, stock(prompt(900)).logits[:, -1:])
    assert at_first_layer == [allocator.pins] * 2 and allocator.pins > 8
    assert allocator.idle_bytes == allocator.bytes < 2 * ml.report(ours).cache_host_bytes


def test_idle_blocks_count_as_free_and_give_way_to_other_sizes(allocator, monkeypatch):
    _, ours = pair(kv="offload")
    ours(prompt(1024))
    pins, total = allocator.pins, allocator.bytes
    monkeypatch.setattr(usage, "free_host_bytes", lambda: total + 1000 - allocator.bytes)
    monkeypatch.setattr(usage, "free_bytes", lambda device: 2**30)
    ours(prompt(768))
    assert allocator.pins == pins
    ours(prompt(120, batch=4))
    assert allocator.bytes == total / 2


@pytest.mark.parametrize("allowed", [0, 3])
def test_where_pinning_fails_the_cache_is_pageable(allocator, monkeypatch, allowed):
    allocate, tries = allocator.allocate, []

    def limited(shape, dtype):
        tries.append(shape)
        if allocator.pins >= allowed and not allocator.free.total():
            raise torch.AcceleratorError("CUDA error: out of memory")
        return allocate(shape, dtype)

    monkeypatch.setattr(allocator, "allocate", limited)
    stock, ours = pair(kv="offload", chunk_size=128)
    with pytest.warns(ml.MinferenceWarning, match="pin no more") as caught:
        close(ours(prompt(1024)).logits, stock(prompt(1024)).logits)
    assert len(caught) == 1 and len(tries) == 2 * allowed + 1 and ml.report(ours).chunk_size == 128


@pytest.mark.parametrize("rows, tokens", [(8, 17_000), (1, 100_000), (3, 40_000), (1, 2**20)])
@pytest.mark.parametrize("kv, bits", [("offload", 16), ("int8", 9)])
@pytest.mark.slow
def test_a_plan_counts_what_is_really_pinned(rows, tokens, kv, bits):
    options = {} if kv == "offload" else {"offload": True}
    plan = ml.plan("llama-3-8b-1m", tokens, "79GiB", kv=kv, kv_kwargs=options, batch_size=rows, max_new_tokens=0)
    sizes = segments.host_sizes(CACHES[kv](), Geometry(8, 128, 128, 2), torch.bfloat16, rows, tokens)
    really = 32 * sum(2 ** (size - 1).bit_length() for size in sizes)
    assert 0.99 * really < plan.host_bytes < 1.03 * really
    assert really < 1.03 * 32 * rows * tokens * 2048 * bits / 8


def test_unpatch_gives_back_what_no_cache_holds(allocator):
    _, ours = pair(kv="offload")
    cache = cache_of(ours(prompt(512)))
    held = allocator.bytes
    ours(prompt(512))
    assert allocator.bytes == 2 * held
    ml.unpatch(ours)
    assert allocator.bytes == held and cache.get_seq_length() == 512
