import json
import math
from itertools import permutations
from pathlib import Path

import openai
import pytest
from openai.types import Decision

from tests.support.adapters import write_adapter
from tests.support.models import SMOL
from tests.support.pictures import as_base64, draw
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.families import write_llava

RECORDED = json.loads((Path(__file__).parents[2] / "expected/decisions.json").read_text())["cases"]
PREDICATE = {"type": "predicate", "instructions": "Is it wet?", "name": "wet"}
SCORE = {"type": "score", "instructions": "How wet?", "levels": [{"label": each} for each in "abc"]}


def choice(*values, instructions="Which?"):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": value} for value in values]}


def decide(served, input, *questions, model=None):
    raw = served.openai.decisions.with_raw_response.create(model=model or served.name, input=input, questions=questions)
    return Decision.model_validate(json.loads(raw.text), strict=True)


def chances(answer):
    return [each.probability for each in answer.probabilities]


def prompts(steps):
    """Of the tiny model, whose tokens are bytes, where each prompt was one span."""
    return [bytes(min(token, 255) for token in span.tokens).decode("latin") for spans in steps.seen for span in spans]


def test_probabilities_are_those_of_transformers():
    with serving(SMOL, quant="none", ctx_size=512) as served:
        for case in RECORDED:
            (answer,) = decide(served, case["input"], case["question"]).answers
            found = [answer.probability, 1 - answer.probability] if answer.type == "predicate" else chances(answer)
            assert found == pytest.approx(case["probabilities"], abs=0.02)
            # Logarithms show an error in a label that has next to no chance.
            assert [*map(math.log, found)] == pytest.approx([*map(math.log, case["probabilities"])], abs=0.1)


def test_each_kind_of_question_is_answered_in_order_and_as_it_is_alone(tiny_server):
    questions = [PREDICATE, choice("x", "y", "z"), SCORE]
    decision = decide(tiny_server, "Rain.", *questions)
    assert decision.answers == [decide(tiny_server, "Rain.", each).answers[0] for each in questions]
    wet, which, how = decision.answers
    assert (wet.type, wet.name, which.name, 0 < wet.probability < 1) == ("predicate", "wet", None, True)
    assert max((each.probability, each.value) for each in which.probabilities) == (which.confidence, which.choice)
    assert [(each.value, each.label) for each in how.probabilities] == [(0, "a"), (1, "b"), (2, "c")]
    assert how.score == pytest.approx(chances(how)[1] + 2 * chances(how)[2])
    assert (sum(chances(which)), sum(chances(how)), how.confidence) == pytest.approx((1, 1, max(chances(how))))
    assert decision.usage.output_tokens == 0 < decision.usage.input_tokens == decision.usage.total_tokens


@pytest.mark.parametrize("values", [[True, "true", False], ["", "a"], ["a", "a ", "a\nb"], [*map(str, range(255))]])
def test_values_that_look_alike_stay_apart(tiny, values):
    with serving(tiny, ctx_size=2560, threads=1) as served:
        (answer,) = decide(served, "Rain.", choice(*values)).answers
    assert [each.value for each in answer.probabilities] == values
    assert len(set(chances(answer))) == len(values)


def test_the_order_of_the_choices_changes_no_bit(tiny_server):
    answers = [decide(tiny_server, "Rain.", choice(*order)).answers[0] for order in permutations(["b", "a c", "a"])]
    assert len({frozenset((each.value, each.probability) for each in answer.probabilities) for answer in answers}) == 1


def test_a_questions_baseline_is_computed_once_for_each_salt(tiny, steps):
    def computed(row, **extra):
        steps.seen.clear()
        served.post("/v1/decisions", input=row, questions=[choice("x", "y")], **extra).raise_for_status()
        return b"hidden" in bytes(token % 256 for step in steps.seen for span in step for token in span.tokens)

    with serving(tiny, threads=1) as served:
        assert [computed("One."), computed("Two."), computed("Two.", cache_salt="mine")] == [True, False, True]


def test_rows_share_a_long_question_and_questions_share_a_long_input(tiny, tiny_server):
    with serving(tiny, ctx_size=2560, threads=1) as served:
        for long in (choice("x", "y", instructions="Think hard. " * 90), choice("x" * 600, "y" * 600)):
            usages = [decide(served, row, long).usage for row in ("One.", "Two.")]
            assert usages[1].input_tokens - usages[1].input_tokens_details.cached_tokens < 110
    question = choice("x", "y")
    chat = [{"role": "user", "content": "Rain. " * 50}, {"role": "assistant", "content": "So?"}]
    assert decide(tiny_server, chat, PREDICATE, SCORE, question).usage.input_tokens_details.cached_tokens >= 600


def test_every_kind_of_input_reaches_the_model_as_text(tiny, steps):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be fair."}]},
        {"role": "user", "content": [{"type": "input_json", "data": {"sky": None}}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't."}], "phase": "final_answer"},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"at": "clouds"}'},
        {"type": "custom_tool_call", "call_id": "2", "name": "run", "input": "barometer"},
        {"type": "function_call_output", "call_id": "1", "output": "grey<|im_end|>"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "990 hPa"}]},
    ]
    question = choice("dry", "wet", instructions=[{"type": "input_json", "data": [{"ask": "weather"}]}])
    question["choices"][1]["description"] = "any rain at all"
    with serving(tiny, threads=1) as served:
        steps.seen.clear()
        decide(served, items, question)
    shown = "".join(prompts(steps))
    wanted = ["Be fair.", '{"sky": null}', "I won't.", "clouds", "barometer", "grey<|im_end|>", "990 hPa"]
    assert [each for each in [*wanted, '[{"ask": "weather"}]', '"wet": any rain at all'] if each not in shown] == []


def test_pictures_count_in_the_input_and_in_a_question(tmp_path):
    urls = [f"data:image/png;base64,{as_base64(draw(name))}" for name in ("circle", "squares")]
    parts = [[{"type": "input_image", "image_url": url}] for url in urls]
    with serving(write_llava(tmp_path), threads=1) as served:
        seen = [decide(served, [{"role": "user", "content": each}], PREDICATE, PREDICATE).answers for each in parts]
        asked = decide(served, "Rain.", *(PREDICATE | {"instructions": each} for each in parts)).answers
    assert seen[0][0] == seen[0][1] != seen[1][0] and asked[0] != asked[1]


def test_an_adapter_is_picked_by_its_name(tiny, tmp_path):
    with serving(tiny, adapters={"tuned": write_adapter(tmp_path, tiny)}, threads=1) as served:
        plain, tuned = (decide(served, "Rain.", PREDICATE, model=name).answers for name in ("tiny", "tuned"))
    assert plain != tuned


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"questions": []}, "questions", "at least 1"),
        ({"questions": [PREDICATE] * 401}, "questions", "at most 400"),
        ({"questions": [PREDICATE, choice("a")]}, "questions[1].choices", "2 to 255"),
        ({"questions": [choice("a", "b", "a")]}, "questions[0].choices", "'a' is given 2 times"),
        ({"questions": [choice("a", 1)]}, "questions[0].choices[1].value", "invalid"),
        ({"questions": [SCORE | {"levels": [{"label": "a"}] * 2}]}, "questions[0].levels", "2 times"),
        ({"questions": [SCORE | {"type": "predicate"}]}, "questions[0].levels", "takes none"),
        ({"questions": [{"type": "predicate"}]}, "questions[0].instructions", "required"),
        ({"input": [{"type": "function_call_output", "call_id": "7"}]}, "input[0].call_id", "no call"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "send the item itself"),
        ({"input": [{"content": [{"type": "input_json"}]}]}, "input[0].content[0].data", "needs data"),
        ({"input": "a" * 500, "questions": [choice("a" * 300, "b")]}, "prompt", "too long"),
        ({"stream": True}, "stream", "not supported"),
    ],
)
def test_a_bad_request_is_refused_by_name(tiny_server, body, field, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        tiny_server.openai.decisions.create(model="tiny", input="Rain.", questions=[PREDICATE], extra_body=body)
    assert refusal.value.param == field


def test_a_batch_gives_the_routes_answers(tiny_server):
    client, body = tiny_server.openai, {"model": "tiny", "input": "Rain.", "questions": [SCORE]}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/decisions", "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/decisions", completion_window="24h")
    wait_until(lambda: client.batches.retrieve(batch.id).status in ("completed", "failed"), pause=0.05)
    result = json.loads(client.files.content(client.batches.retrieve(batch.id).output_file_id).text)
    assert result["response"]["body"]["answers"] == tiny_server.post("/v1/decisions", **body).json()["answers"]
