"""`evaluate` on a task of the user's own."""

import json

import pytest
from peft import LoraConfig, get_peft_model
from support import byte_tokenizer, tiny, watch_tokens

import minference_like as ml
from minference_like import chat
from minference_like.commands import main
from minference_like.harness.own_tasks import RULES
from minference_like.loading import load_stock

RECORDS = [{"context": f"Text {{input}} {i}. " * 9, "input": "Which?", "answer": f"number {i}"} for i in range(3)]


@pytest.mark.parametrize(
    "rule, prediction, answer, score",
    [
        ("contains", "It is The  Tenant.", ["landlord", "the tenant"], 1),
        ("contains", "the tenants", "the tenant", 0),
        ("contains", "It costs 42.", 42, 1),
        ("contains", "The caf\u00e9 has \uff14\uff12", "cafe\u0301 has 42", 1),
        ("contains", "142, 42.5 or -42", 42, 0),
        ("contains", "答案是北京和42个", ["北京和42"], 1),
        ("exact", " paris!", "Paris", 1),
        ("exact", "in Paris", "Paris", 0),
        ("exact", "दिन", "दान", 0),
        ("exact", "ไม่", "ไม้", 0),
        ("contains", "คำตอบคือแมว", "แมว", 1),
        ("contains", "It is written in C.", "C++", 0),
        ("contains", "It is written in C++.", "c++", 1),
        ("contains", "rock+roll", "rock", 1),
        ("exact", "A-", "A+", 0),
        ("exact", ">5", ["<5", "$5", 5], 0),
        ("contains", "\N{MINUS SIGN}5 or .5", 5, 0),
        ("contains", "It ends in chapter 4.Then...5 more cost $6.", "then 5 more cost $6", 1),
        ("exact", "3", 3.0, 1),
        ("f1", "a red car", "the red bus", 0.5),
        ("f1", "A", ["B", "A"], 1),
        ("f1", "北京市", "北京", 0.8),
    ],
)
def test_rules(rule, prediction, answer, score):
    assert RULES[rule](prediction, answer) == score


def test_a_function_scores_the_stock_models_answers_and_can_be_changed_without_a_new_run(tiny_folder, tmp_path):
    (model, tokenizer), stock = ml.load(tiny_folder), load_stock(tiny_folder)[0]
    prompts = [chat.prompt_ids(tokenizer, f"{record['context']}\n\nWhich?") for record in RECORDS]
    answers = [chat.generate(stock, tokenizer, ids, 6) for ids in prompts]
    records = [{**record, "answer": {"text": x}} for record, x in zip(RECORDS, [*answers[:2], "no"], strict=True)]

    def run(score, **more):
        options = dict(dataset=records, score=score, output_dir=tmp_path, max_new_tokens=6, progress=False, **more)
        return ml.evaluate(model, tokenizer, "Mine", **options).scores

    with pytest.raises(ml.InputError, match="from 0 to 1"):
        run(lambda prediction, answer: 100)
    assert (
        run(lambda prediction, answer: prediction == answer["text"]) == ml.compare(tmp_path).scores == {"Mine": 2 / 3}
    )
    seen = watch_tokens([model.model.layers[0].mlp])
    assert run(lambda prediction, answer: 0.25) == ml.compare(tmp_path).scores == {"Mine": 0.25} and not seen
    with pytest.raises(ml.InputError, match="has changed"):
        run(min, templates={"Mine": "{input} {context}"})


def test_another_adapter_or_config_never_gets_the_earlier_predictions(tmp_path):
    def folder(model):
        options = dict(dataset=RECORDS[:1], score="exact", output_dir=tmp_path, max_new_tokens=1, progress=False)
        return ml.evaluate(model, byte_tokenizer(), "mine", **options).folder

    def plain(eps):
        return folder(tiny(vocab_size=260, rms_norm_eps=eps))

    lora = LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    (model := get_peft_model(tiny(vocab_size=260), lora, "first")).add_adapter("second", lora)
    found = [plain(0.1), plain(0.2), plain(0.3), folder(model.eval())]
    with model.disable_adapter():
        found.append(folder(model))
    model.set_adapter("second")
    found.append(folder(model))
    assert len(set(found)) == 6 and [plain(0.3), plain(0.2), folder(model)] == [found[2], found[1], found[5]]
    for path in (found[0] / "settings.json", found[1] / "settings.json"):  # The first release stored no config.
        stored = json.loads(path.read_text())
        del stored["settings"]["config"]
        path.write_text(json.dumps(stored))
    assert [plain(0.1), plain(0.2)] == found[:2]


def test_a_file_beside_a_built_in_task(tiny_folder, tmp_path, capsys):
    for name in ("mine", "passkey"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    flags = ["--model_name_or_path", tiny_folder, "--output_dir", tmp_path / "out", "--data_dir", tmp_path]
    command = ["eval", "--task", f"{tmp_path}/mine.jsonl,passkey", "--score", "f1", "--max_new_tokens", 2, *flags]
    assert main(list(map(str, command))) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"mine": 0, "passkey": 0}
    (path,) = tmp_path.glob("out/*/prediction_mine.jsonl")
    path.write_text(json.dumps({**json.loads(path.read_text().splitlines()[0]), "prediction": "number"}) + "\n")
    assert main(["score", str(path)]) == 0 and "66.67" in capsys.readouterr().out


@pytest.mark.parametrize(
    "task, options, message",
    [
        ("mine", {"score": None}, "--score"),
        ("mine", {"score": "fuzzy"}, "contains"),
        ("passkey", {}, "have theirs"),
        ("../mine", {}, "cannot be a task"),
        ("mine", {"dataset": None}, "no records"),
        ("mine", {"dataset": "mine.jsonl"}, "as the task"),
        ("mine", {"dataset": [{**RECORDS[0], "options": ["one", "two"]}]}, "no place for 'options'"),
        ("mine", {"rules": "corrected"}, "built-in"),
        ("mine", {"dataset": [{**RECORDS[0], "answer": "?"}]}, "cannot compare"),
        ("mine", {"dataset": [{**RECORDS[0], "answer": {1}}], "score": min}, "JSON"),
    ],
)
def test_mistakes_show_before_a_model_is_needed(task, options, message):
    with pytest.raises(ml.MinferenceError, match=message):
        ml.evaluate(None, None, task, **{"dataset": RECORDS, "score": "exact", **options})
