"""Offloading under a double whose non-blocking copies land as late as PyTorch's documentation allows."""

import copy

import pytest
import torch
from support import byte_tokenizer, cache_of, close, generated, on, padded, pair, prompt, tiny

import minference_like as ml
from minference_like import chat
from minference_like.caches import saving, segments, store
from minference_like.kernels import devices, pinned
from minference_like.memory import fit, usage
from minference_like.patches import planning

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:.*cache layers do not fit")]


def spoil(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


class LateLink(devices.Link, pinned.PinnedMemory):
    """A copy on the second stream reads its source only when the device joins that stream. What goes to pinned memory
    reaches later copies in order, but the host only once it has waited. Until then, a target holds nonsense."""

    def __init__(self):
        devices.Link.__init__(self, devices.HOST, stream=object())
        pinned.PinnedMemory.__init__(self)
        self.pinned, self.queued, self.unseen, self.late = [], [], [], 0

    def allocate(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        self.pinned.append(tensor.untyped_storage())
        return tensor

    def _on_device(self, target, source, stream):
        with torch.inference_mode():
            for tensor, values, _ in self.unseen:
                tensor.copy_(values)
            target.copy_(source)
            if target.untyped_storage() in self.pinned:
                self.unseen.append((target, target.clone(), stream))
            for tensor, *_ in self.unseen:
                spoil(tensor)
        self.late += 1
        return target

    def _land(self, streams):
        with torch.inference_mode():
            for tensor, values, stream in self.unseen:
                tensor.copy_(values) if stream in streams else spoil(tensor)
        self.unseen = [entry for entry in self.unseen if entry[2] not in streams]

    def _copy(self, target, source):
        spoil(target)
        self.queued.append((target, source))
        return target

    def join(self):
        while self.queued:
            self._on_device(*self.queued.pop(0), "second")

    def drain(self):
        self.join()
        self._land({"second"})

    def synchronize(self, device):
        self.join()
        self._land({"second", "main"})

    def copy_rows(self, target, source, non_blocking):
        return self._on_device(target, source, "main") if non_blocking else target.copy_(source)


@pytest.fixture
def link(monkeypatch):
    link = LateLink()
    for module in (store, segments, fit):
        monkeypatch.setattr(module, "SEGMENT", 64)
    monkeypatch.setattr(store, "SMALL", 8)
    monkeypatch.setattr(usage, "can_spill", lambda device: True)
    monkeypatch.setattr(pinned, "MEMORY", link)
    for module, name, double in [
        (devices, "link_to", lambda device: link),
        (saving, "link_to", lambda device: link),
        (devices, "synchronize", link.synchronize),
        (devices, "copy_rows", link.copy_rows),
        (segments, "copy_rows", link.copy_rows),
    ]:
        monkeypatch.setattr(module, name, double)
    return link


OFFLOADED = [
    {"kv": "offload"},
    {"kv": "offload", "kv_kwargs": {"host_attention": True}},
    {"kv": "int8", "kv_kwargs": {"offload": True}},
    {"kv": "quest", "kv_kwargs": {"offload": True, "token_budget": 64}},
    {"kv": "snapkv", "kv_kwargs": {"offload": True, "budget": 100}},
    {"kv": "offload", "attn": "sparse", "dense_below": 0},
    {"kv": "offload", "decode": "sparse", "dense_below": 0},
]


def conversation(model):
    ids = prompt(300)
    cache = cache_of(model(ids[:, :200]))
    found = [model(ids[:, 200:260], **on(cache)).logits[:, -1], copy.deepcopy(cache).layers[0].keys[:, :, -9:] + 0]
    cache.crop(-30)
    found.append(generated(model, 20, input_ids=ids, **on(cache))[1])
    return [*found, generated(model, 12, **padded(150, 70), num_beams=2)[1]]


@pytest.mark.parametrize("options", OFFLOADED)
@pytest.mark.slow
def test_an_offloaded_cache(options, request):
    _, ours = pair(chunk_size=64, **options)
    expected, link = conversation(ours), request.getfixturevalue("link")
    close(conversation(ours), expected)
    assert link.late > 20


def test_a_sliding_window_and_a_saved_document(link, tmp_path):
    stock, tokenizer, text = tiny("mistral", sliding_window=90, vocab_size=260), byte_tokenizer(), "Some text. " * 20
    expected = chat.generate(stock, tokenizer, chat.prompt_ids(tokenizer, text.rstrip() + "\n\nWhy?"), 40)
    document = ml.Document(ml.patch(stock, kv="offload", chunk_size=64), tokenizer, text)
    assert document.ask("Why?", 40) == expected
    document.save(tmp_path / "a")
    assert ml.Document.load(stock, tokenizer, tmp_path / "a").ask("Why?", 40) == expected


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid"])
def test_hidden_states_on_the_host(family, link, monkeypatch):
    stock, ours = pair(family, chunk_size=128, max_memory=1050 * 1024)
    plans, arrange = [], planning.arrange
    monkeypatch.setattr(planning, "arrange", lambda *args, **more: plans.append(arrange(*args, **more)) or plans[-1])
    close(ours(prompt(1024)).logits[:, -9:], stock(prompt(1024)).logits[:, -9:])
    close(generated(ours, 3, input_ids=prompt(1024))[1], generated(stock, 3, input_ids=prompt(1024))[1])
    close(ours.model(prompt(1024)).last_hidden_state, stock.model(prompt(1024)).last_hidden_state)
    assert plans[0].hidden_on_host


def test_the_double_notices_a_missing_wait(link, monkeypatch):
    stock, ours = pair(kv="offload", kv_kwargs={"host_attention": True})
    cache = cache_of(ours(prompt(100)))
    monkeypatch.setattr(LateLink, "_land", lambda self, streams: None)
    ours(prompt(100), **on(cache))
    assert ours(prompt(1), **on(cache)).logits.isnan().any()


def test_without_a_stream_no_copy_is_left_to_run_late(monkeypatch):
    """On MPS, a late copy reads its source after that was freed."""
    asked, copy_rows = [], segments.copy_rows
    monkeypatch.setattr(segments, "copy_rows", lambda *args: asked.append(args[2]) or copy_rows(*args))
    pieces = cache_of(pair(kv="offload")[1](prompt(50))).layers[0].store.pieces()
    segments.to_card(pieces, devices.Link(torch.device("meta")))
    assert asked == [False, False]
