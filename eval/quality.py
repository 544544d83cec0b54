"""KL from the stock model against density, on a real model and real text."""

import argparse

import minference_like as ml
from minference_like import chat
from minference_like.commands.flags import SMALL_MODEL
from minference_like.harness.benchmarks import quality
from minference_like.loading import load_stock
from minference_like.patterns.sparse import PRESETS


def patterns(model, tokenizer, arguments) -> None:
    settings = {name: {"attn": "sparse", "attn_kwargs": {"preset": name}} for name in arguments.presets}
    settings.update({name: {"attn": name} for name in arguments.patterns})
    for text in arguments.texts:
        ids = quality.text_ids(tokenizer, text, arguments.tokens)
        dense = quality.log_probabilities(ml.unpatch(model), ids)
        for name, options in settings.items():
            point = quality.divergence(model, ids, dense, **options)
            print(
                f"{text:10} {name:12} {ids.shape[1]} tokens  density {point.density:.3f}  KL {point.kl:.4f}", flush=True
            )
    for name, options in {"dense": {}, **settings}.items() if arguments.recall else ():
        found = quality.recalled(ml.patch(model, **options), tokenizer, arguments.tokens)
        print(f"recall     {name:12} {found} of {len(quality.codes())} facts", flush=True)


def caches(model, tokenizer, arguments) -> None:
    ((place, code),) = quality.codes(1).items()
    ids = chat.prompt_ids(tokenizer, f"{quality.haystack(tokenizer, 4050, {place: code})}\n\n{quality.question(place)}")
    config = model.config
    exact = (
        len(ids) * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * model.dtype.itemsize
    )
    for kv, kv_kwargs in (("auto", None), ("int8", None), ("int4", None), ("snapkv", {"budget": 1024})):
        answer = chat.generate(ml.patch(model, kv=kv, kv_kwargs=kv_kwargs), tokenizer, ids, 24)
        share = ml.report(model).cache_device_bytes / exact
        print(
            f"{kv:8} {len(ids)} tokens  {share:6.1%} of the exact cache  found: {code in answer}  {answer!r}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", help="by default float32 on a CPU")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--texts", nargs="*", choices=quality.TEXTS, default=["prose"])
    parser.add_argument("--presets", nargs="*", choices=PRESETS, default=["balanced"])
    parser.add_argument("--patterns", nargs="*", default=[], help="other patterns, with their defaults")
    parser.add_argument("--recall", action="store_true", help="also ask for twelve facts hidden in prose")
    parser.add_argument("--caches", action="store_true", help="instead, ask each small cache for a fact in 4K tokens")
    arguments = parser.parse_args()
    model, tokenizer = load_stock(arguments.model, **({"dtype": arguments.dtype} if arguments.dtype else {}))
    print(f"{arguments.model}, {model.dtype}, on {model.device}")
    (caches if arguments.caches else patterns)(model, tokenizer, arguments)


if __name__ == "__main__":
    main()
