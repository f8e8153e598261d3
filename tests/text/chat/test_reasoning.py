from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shoal.text.chat.reasoning import ReasoningRules, ReasoningTracker
from shoal.text.chat.syntax import HARMONY, THINK
from tests.support.chats.chat_formats import TEMPLATES, FormatBench
from tests.support.models import write_folder
from tests.support.serving import serving

ONLY_LETTERS = {token: -100 for token in range(260) if chr(token) not in "abc"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_folder(tmp_path_factory.mktemp("thinker"), template=TEMPLATES["qwen3.5"])) as running:
        yield running


def ask(server, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "logit_bias": ONLY_LETTERS}
    return server.post("/v1/chat/completions", **body | {"max_tokens": 70} | fields).json()["choices"][0]


@pytest.mark.parametrize(
    ("rules", "before", "answer"),
    [
        (ReasoningRules(THINK, False), " <think>a\n</think>\n\n", "b</think>"),
        (ReasoningRules(THINK, False), "", " <thin air"),
        (ReasoningRules(THINK, False), "", "<thi"),
        (ReasoningRules(THINK, True), "a</thi", ""),
        (ReasoningRules(HARMONY.reasoning, False, None, HARMONY.content_starts), "<|channel|>final<|message|>", "ab"),
    ],
)
def test_a_tracker_tells_the_answer_from_what_comes_before_it(rules, before, answer):
    tracker, text, found = ReasoningTracker(rules, None), before + answer, ["", ""]
    for at, character in enumerate(text, 1):
        parts = ("", character) if tracker.in_answer else tracker.add(character, last=at == len(text))
        found = [whole + part for whole, part in zip(found, parts, strict=True)]
    assert found == [before, answer]


@pytest.mark.parametrize(
    ("name", "written", "forced"),
    [
        ("hermes", "<think>abc", "\n</think>"),
        ("hermes", "<think>a</", "think>"),
        ("hermes", "<think>ab", ""),
        ("hermes", "abcdefgh", ""),
        ("harmony", "<|channel|>analysis<|message|>ab<|end|>", "<|start|>assistant"),
    ],
)
def test_a_spent_budget_forces_what_is_left_of_the_end_marker(name, written, forced):
    bench = FormatBench(TEMPLATES[name], special=name == "harmony")
    tracker, tokens = ReasoningTracker(bench.plan(thinking_budget=3).format.reasoning_rules, bench.vocabulary), []
    for token in bench.vocabulary.encode(written):
        tracker.add(bench.vocabulary.decode([token]))
    while (token := tracker.forced_token()) is not None:
        tokens.append(token)
        tracker.add(bench.vocabulary.decode([token]))
    assert bench.vocabulary.decode(tokens) == forced


def test_the_end_marker_is_forced_without_the_space_that_sentencepiece_adds():
    vocabulary = SimpleNamespace(
        encode=lambda text, **_: list(b" " + text.encode()), piece=lambda token: bytes([token])
    )
    assert ReasoningTracker(ReasoningRules(THINK, True, 0), vocabulary).forced_token() == ord("\n")


def test_a_budget_closes_the_reasoning_with_the_same_bits_in_any_batch_and_under_drafts(server, tmp_path):
    def answers(server, budgets):
        with ThreadPoolExecutor(len(budgets)) as pool:
            return list(pool.map(lambda budget: ask(server, thinking_budget_tokens=budget, logprobs=True), budgets))

    budgets = [1, 17, 30, 41]
    alone = [answers(server, [budget])[0] for budget in budgets]
    assert [len(each["message"]["reasoning_content"]) for each in alone] == budgets
    assert all(each["message"]["content"] for each in alone)
    assert answers(server, budgets) == alone
    with serving(write_folder(tmp_path, template=TEMPLATES["qwen3.5"]), drafts=False) as undrafted:
        assert answers(undrafted, budgets) == alone


def test_stop_strings_and_constraints_apply_to_the_answer_alone(server):
    stopped = ask(server, thinking_budget_tokens=9, stop=[*"abc\n"])
    assert (len(stopped["message"]["reasoning_content"]), stopped["finish_reason"]) == (9, "stop")
    assert not stopped["message"]["content"]
    message = ask(server, thinking_budget_tokens=9, regex=" [0-9]")["message"]
    assert (len(message["reasoning_content"]), message["content"][0], message["content"][1:].isdigit()) == (
        9,
        " ",
        True,
    )


def test_a_forced_call_follows_the_reasoning(server):
    parameters = {"properties": {"x": {"enum": ["007"]}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    choice = ask(
        server, thinking_budget_tokens=5, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=200
    )
    assert len(choice["message"]["reasoning_content"]) == 5
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [
        {"name": "f", "arguments": '{"x": "007"}'}
    ]
