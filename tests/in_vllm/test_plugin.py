"""The plugin is inert until it is chosen, and refuses by name what it cannot serve."""

import os
import subprocess
import sys
from types import SimpleNamespace

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import pytest
import torch
import vllm
from vllm.config import AttentionConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.plugins import load_general_plugins
from vllm.v1.attention import selector

import minference_like as ml
from minference_like.harness.benchmarks.fake_card import LiveBytes
from minference_like.serving.vllm import check_version, memory

pytestmark = pytest.mark.cpu
load_general_plugins()


def configured(options=None, backend="CUSTOM", speculative=None, **parallel):
    selector._cached_get_attn_backend.cache_clear()
    additional = {} if options is None else {"minference_like": options}
    config = VllmConfig(attention_config=AttentionConfig(backend=backend), additional_config=additional)
    config.speculative_config = speculative  # Set afterwards, because vLLM turns some of these off on a CPU.
    for name, value in parallel.items():
        setattr(config.parallel_config, name, value)
    return set_current_vllm_config(config)


def layer(cache_dtype="auto", needs=None, alibi=None, **extras):
    backend = selector.get_attn_backend(64, torch.float32, cache_dtype, **(needs or {}))
    return backend.get_impl_cls()(4, 64, 0.125, 2, alibi, None, cache_dtype, None, "decoder", None, **extras)


def test_it_is_inert_unless_chosen():
    with configured(backend=None):
        assert selector.get_attn_backend(64, torch.float32, "auto").get_name() == "CPU_ATTN"
    with configured():
        assert selector.get_attn_backend(64, torch.float32, "auto").__module__.startswith("minference_like")
    code = (
        "import sys; from vllm.plugins import load_general_plugins as load; load();"
        "print(*sorted(x for x in sys.modules if x.startswith('minference_like.')))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "minference_like.serving.vllm" in loaded and not any("kernels" in x or "runners" in x for x in loaded)


def test_options_without_the_back_end_are_refused():
    with configured({"attn": "sparse"}, None), pytest.raises(ml.OptionError, match="--attention-backend CUSTOM"):
        layer()


@pytest.mark.parametrize(
    "options, words",
    [
        ({"kv": "int4"}, "any of attn, attn_kwargs"),
        ("sparse", "Pass a dict"),
        ({"attn": "flexprefill"}, "Choose from 'dense', 'sparse'"),
        ({"attn": "sparse", "attn_kwargs": {"preset": "quick"}}, "'accurate', 'balanced', 'fast'"),
        ({"attn": "sparse", "attn_kwargs": {"fp8": True}}, "copy of the keys"),
        ({"dense_below": -1}, "whole number"),
    ],
)
def test_bad_options(options, words):
    with configured(options), pytest.raises(ml.OptionError, match=words):
        layer()


@pytest.mark.parametrize(
    "arguments, words",
    [
        (dict(cache_dtype="fp8"), "kv_cache_dtype not supported"),
        (dict(needs={"has_sink": True}), "sinks not supported"),
        (dict(needs={"use_mla": True}), "MLA not supported"),
        (dict(needs={"attn_type": "encoder"}), "encoder not supported"),
        (dict(alibi=[0.5] * 4), "has ALiBi"),
        (dict(layer_idx=0, dual_chunk_attention_config={}), "has Dual Chunk Attention"),
        (dict(chunk_lookback=1), "has chunk_lookback"),
    ],
)
def test_attention_that_it_lacks(arguments, words):
    with configured(), pytest.raises(ml.MinferenceError, match=words):
        layer(**arguments)


@pytest.mark.parametrize(
    "settings, words",
    [
        (dict(speculative=SpeculativeConfig(method="ngram", num_speculative_tokens=2)), "speculative decoding"),
        (dict(enable_dbo=True), "micro-batches"),
        (dict(prefill_context_parallel_size=2), "PCP not supported"),
        (dict(decode_context_parallel_size=2), "DCP not supported"),
    ],
)
def test_engine_settings_that_it_lacks(settings, words):
    with configured(**settings), pytest.raises(ml.MinferenceError, match=words):
        layer()


@pytest.mark.parametrize("shape", [(2, 9, 64, 2, 64), (9, 64, 2, 128), (9, 2, 16, 128)])
def test_another_layout(shape):
    with configured(), pytest.raises(ml.UnsupportedModelError, match=r"has the shape \(\d.*reads \[pages, 2, "):
        layer().do_kv_cache_update(None, None, None, torch.zeros(shape), None)


@pytest.mark.parametrize("version", ["0.31.2", "0.34.0", "0.330.0"])
def test_another_version(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ImportError, match=f"tested with vLLM 0.33, and this is {version}"):
        check_version()


@pytest.mark.parametrize("windows, multiple", [([None] * 4, 1), ([None, 9, 9, 9], 1), ([None, None, None, 9], 3)])
def test_the_outlines_are_claimed_until_the_cache_is_made(windows, multiple):
    layers = {
        index: SimpleNamespace(get_kv_cache_spec=None, sliding_window=x, impl=SimpleNamespace(selects=x is None))
        for index, x in enumerate(windows)
    }
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context=layers),
        model_config=SimpleNamespace(max_model_len=4096),
    )
    query = torch.empty(256, 4, 128)
    with LiveBytes() as live:
        for _ in layers:
            memory.claim(config, query, 2, 10**8)
    assert live.peak["cpu"] > live.now["cpu"] == pytest.approx(0.024 * multiple * 10**8, rel=0.01)
    memory.release()
    assert live.now["cpu"] == 0
