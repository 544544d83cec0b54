"""Calls that are refused only where their result could differ from stock's, and are served everywhere else."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import cache_of, close, on, padded, pair, prompt, same_generation, tiny, watch_tokens
from transformers import DynamicCache

import minference_like as ml

EVICTING = {"kv": "snapkv", "kv_kwargs": {"budget": 64}}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("made", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("base", [False, True])
def test_deleting_a_model_frees_its_weights_at_once(base, made, no_collector):
    model = made(ml.patch(ml.patch(tiny().model if base else tiny()), chunk_size=8))
    model(prompt(20)) if base else model.generate(prompt(20), max_new_tokens=2)
    weights = [weakref.ref(x) for x in model.parameters()]
    del model
    assert not any(ref() is not None for ref in weights)


def test_a_method_or_a_decoder_outlives_its_model():
    stock, settings = tiny(), dict(max_new_tokens=4, do_sample=False)
    assert torch.equal(ml.patch(tiny()).generate(prompt(9), **settings), stock.generate(prompt(9), **settings))
    decoder = ml.patch(tiny(), chunk_size=8).model
    seen = watch_tokens([decoder.layers[0].mlp])
    close(decoder(prompt(20)).last_hidden_state, stock.model(prompt(20)).last_hidden_state)
    assert max(seen) == 8


def test_training_mode_is_refused_only_for_gradients_or_dropout():
    stock, ours = pair()
    same_generation(ours.train(), stock, input_ids=prompt(20))
    with pytest.raises(ml.UnsupportedCallError, match="eval"):
        pair(config={"attention_dropout": 0.1})[1].train().generate(prompt(20), max_new_tokens=1)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_4d_mask_that_only_hides_padding(side, additive):
    (stock, ours), batch = pair(chunk_size=16), padded(30, 11, side=side)
    real = batch["attention_mask"].bool()
    mask = real[:, None, None].expand(-1, 1, 30, -1).tril()
    ahead, packed = mask.clone(), mask.clone()
    ahead[0, 0, 3, 9], packed[0, 0, 10:, :10] = True, False

    def logits(model, mask):
        mask = torch.where(mask, 0, torch.finfo().min) if additive else mask
        return model(batch["input_ids"], attention_mask=mask).logits[real]

    close(logits(ours, mask), logits(stock, mask))
    for model, other in ((ours, ahead), (ours, packed), (pair("mistral", {"sliding_window": 9})[1], mask)):
        with pytest.raises(ml.UnsupportedCallError, match="2-D"):
            logits(model, other)


def test_an_evicting_cache_within_its_budget_refuses_nothing():
    stock, ours = pair("mistral", {"sliding_window": 20}, **EVICTING)
    batch = padded(50, 20, side="right")
    real = batch["attention_mask"].bool()
    close(ours(**batch).logits[real], stock(**batch).logits[real])
    lookup = dict(input_ids=prompt(10).repeat(1, 4), prompt_lookup_num_tokens=4, max_new_tokens=40, do_sample=False)
    assert torch.equal(ours.generate(**lookup), stock.generate(**lookup))
    for opener in (stock, pair("mistral", {"sliding_window": 20}, kv="offload")[1]):
        cache = cache_of(opener(prompt(60)[:, :50]))
        close(ours(prompt(60)[:, 50:], **on(cache)).logits, stock(prompt(60)).logits[:, 50:])


def test_an_evicting_cache_past_its_budget_refuses_before_any_layer_runs():
    stock, ours = pair(**EVICTING)
    ours.model.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("a layer ran"))
    for message, call in {
        "Prompt lookup": lambda: ours.generate(prompt(70), prompt_lookup_num_tokens=4, max_new_tokens=4),
        "padding on the left": lambda: ours(**padded(70, 20, side="right")),
        "past its budget": lambda: ours(prompt(1), **on(cache_of(stock(prompt(70))))),
    }.items():
        with pytest.raises(ml.UnsupportedCallError, match=message):
            call()


def test_the_remedy_for_a_refused_lookup_works_on_the_same_cache():
    (_, ours), cache = pair(**EVICTING), DynamicCache()
    with pytest.raises(ml.UnsupportedCallError, match="Generate without them"):
        ours.generate(prompt(70), prompt_lookup_num_tokens=4, max_new_tokens=4, **on(cache))
    assert torch.equal(*(ours.generate(prompt(70), max_new_tokens=4, **more) for more in (on(cache), {})))


def test_transformers_ways_to_ask_for_a_cache():
    (stock, ours), settings = pair(), dict(input_ids=prompt(30), max_new_tokens=5, do_sample=False)
    expected = stock.generate(**settings)
    offloading = DynamicCache()
    offloading.offloading = True  # The argument of that name opens a CUDA stream.
    for asked in ({"cache_implementation": "offloaded"}, on(offloading)):
        assert torch.equal(ours.generate(**settings, **asked), expected) and ml.report(ours).cache == "host"
    assert torch.equal(ours.generate(**settings, cache_implementation="static"), expected)
    assert ml.report(ours).cache != "host"


def test_activated_lora_is_refused_only_across_chunks():
    ids = prompt(40)
    settings = dict(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    stock = get_peft_model(tiny(), LoraConfig(alora_invocation_tokens=ids[0, 30:33].tolist(), **settings)).eval()
    ours = ml.patch(copy.deepcopy(stock), chunk_size=40)
    close(ours(input_ids=ids).logits, stock(input_ids=ids).logits)
    with pytest.raises(ml.UnsupportedCallError, match="chunk_size of at least 40"):
        ml.patch(ours, chunk_size=16)(input_ids=ids)
    with ours.disable_adapter():
        close(ours(input_ids=ids).logits, tiny()(ids).logits)


def test_a_scaled_window_is_the_window():
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    stock, ours = pair(config={"max_position_embeddings": 64, "rope_parameters": yarn})
    close(ours(prompt(200)).logits, stock(prompt(200)).logits)
    with pytest.warns(ml.MinferenceWarning, match="window is 256"):
        ours(prompt(257))


def test_load_overrides_the_config(tiny_folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
    given = {name: value for name, value in yarn.items() if name != "rope_theta"}
    model, _ = ml.load(tiny_folder, rope_parameters=given, max_position_embeddings=256, kv="offload")
    expected = tiny("qwen2", vocab_size=260, rope_parameters=yarn, max_position_embeddings=256)(prompt(200)).logits
    close(model(prompt(200)).logits, expected)
    for name, value in (("rope", yarn), ("rope_scaling", {"type": "yarm"}), ("max_position_embeddings", "8k")):
        with pytest.raises(ml.OptionError, match=name):
            ml.load(tiny_folder, **{name: value})


@pytest.mark.cpu
def test_max_memory_limits_the_device_map(tiny_folder, tmp_path):
    model, _ = ml.load(tiny_folder, device_map="auto", max_memory={"cpu": "300KiB"}, offload_folder=tmp_path)
    assert "disk" in model.hf_device_map.values()
