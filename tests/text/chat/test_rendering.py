import itertools
import json
import random
import re
from datetime import date, datetime

import pytest

import shoal
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.tools import Tool
from tests.support.models import write_tokenizer
from tests.text.chat.templates import TEMPLATES

FIND = Tool("find", "Finds a thing", {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]})


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    vocabulary = shoal.Tokenizer.load(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))._vocabulary

    def render(template, messages, tools=(), **options):
        templates = {"default": TEMPLATES.get(template, template)}
        return Conversation(messages, tools, **options).prompt(vocabulary.with_config(templates=templates)).text

    return render


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*keys, content=None, **fields):
    made = [{"id": f"call_{key}", "function": {"name": "find", "arguments": json.dumps({"key": key})}} for key in keys]
    return says("assistant", content, tool_calls=made, **fields)


def result(key, content):
    return says("tool", content, tool_call_id=f"call_{key}")


def random_history(rng):
    words, messages = (f"W{number}W" for number in itertools.count()), []
    for role in rng.choices(["system", "user", "assistant", "tool", "calls"], [1, 2, 2, 1, 3], k=rng.randint(1, 7)):
        if role != "calls":
            messages.append(says(role, next(words)))
            continue
        keys = [next(words) for _ in range(rng.randint(1, 3))]
        content, reasoning = rng.choice([None, next(words)]), rng.choice([None, "Hm"])
        messages.append(calls(*keys, content=content, reasoning_content=reasoning))
        messages += [result(key, next(words)) for key in rng.sample(keys, len(keys)) if rng.random() < 0.9]
    return messages


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_history_renders_with_every_message_and_tool(render, template):
    rng = random.Random(0)
    for _ in range(100):
        messages, tools = random_history(rng), rng.choice([[], [FIND, Tool("bare")]])
        text = render(template, messages, tools)
        wanted = re.findall(r"W\d+W", json.dumps(messages)) + ["Finds a thing", "bare"] * bool(tools)
        assert [word for word in wanted if word not in text] == [], messages


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_turn_of_an_agents_loop_starts_with_the_prompt_before(render, template):
    messages = [says("system", "Be brief."), says("developer", "Use tools."), says("user", "Go")]
    turns = [
        [calls("a", content="Looking.", reasoning_content="Hm"), result("a", "one")],
        [calls("b", "c"), result("c", "three"), result("b", "two"), says("system", "Hurry.")],
        [says("assistant", "Done."), says("user", "Thanks")],
    ]
    for turn in turns:
        before = render(template, messages, [FIND]).removesuffix("<|im_start|>assistant\n")
        messages += turn
        assert render(template, messages, [FIND]).startswith(before)


def test_a_history_that_the_template_takes_is_left_as_it_is(render):
    messages = [says("system", "a"), says("system", "b"), says("assistant", "c"), says("user", "d"), says("user", "e")]
    turns = "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages)
    assert render("no tools", messages) == render("anything", messages) == turns + "<|im_start|>assistant\n"


def turns_of(text):
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.DOTALL)


def test_system_messages_are_merged_and_a_later_one_stays_in_its_place(render):
    messages = [says("system", "a"), says("developer", "b"), says("user", "c"), says("system", "d")]
    assert turns_of(render("one system", messages)) == [("system", "a\n\nb"), ("user", "c"), ("user", "d")]
    assert turns_of(render("no system", messages)) == [("user", "a\n\nb\n\nc\n\nd")]


def test_two_calls_become_two_turns_each_with_its_own_result(render):
    messages = [says("user", "Go"), calls("a", "b", content="Wait."), result("b", "two"), result("a", "one")]
    call = '<tool_call>\n{{"name": "find", "arguments": {{"key": "{}"}}}}\n</tool_call>'.format
    assert turns_of(render("one call", messages))[1:] == [
        ("assistant", "Wait."),
        ("assistant", call("a")),
        ("tool", "one"),
        ("assistant", call("b")),
        ("tool", "two"),
    ]


def test_fields_reach_the_prompt_under_the_templates_own_names(render):
    loop = [says("user", "Go", name="Ann"), calls("a", reasoning_content="Hm"), result("a", "one")]
    assert "Ann: Go<|im_end|>\nHm<|im_start|>assistant" in render("thinking", loop)
    assert "</tool_call><|im_end|>\n<|im_start|>tool\none" in render("drops", loop, [FIND])
    assert '"arguments": {"key": "a"}' in render("json arguments", loop)


def test_tools_go_to_the_system_prompt_where_the_template_fails_on_their_schema(render):
    template = "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.properties.key.type }}"
    template += "{% endfor %}" + TEMPLATES["no tools"]
    odd = Tool("odd", "Is odd", {"properties": {"key": {"type": ["string", "null"]}}})
    assert "You can call" not in render(template, [says("user", "Go")], [FIND])
    assert "Is odd" in render(template, [says("user", "Go")], [odd])


def test_a_templates_own_refusal_is_passed_on(render):
    with pytest.raises(shoal.ShoalError, match="refused these messages: too rude"):
        render("{{ raise_exception('too rude') }}", [says("user", "Go")])


def test_a_template_that_reads_the_date_gets_todays(render):
    dated = "{% if date_string is not defined %}{% set date_string = '26 Jul 2024' %}{% endif %}{{ date_string }}"
    before = date.today()
    assert before <= datetime.strptime(render(dated, [says("user", "Go")]), "%d %b %Y").date() <= date.today()
    assert render(dated, [says("user", "Go")], variables={"date_string": "1 May"}) == "1 May"


def test_a_model_that_was_taught_tools_by_its_prompt_answers_from_the_result(smol):
    weather = Tool("get_weather", "Get the current weather in a city", {"properties": {"city": {"type": "string"}}})
    call = {"id": "1", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    messages = [
        says("user", "What is the weather in Paris?"),
        says("assistant", None, tool_calls=[call]),
        says("tool", '{"temperature": 21, "sky": "sunny"}', tool_call_id="1"),
    ]
    prompt = Conversation(messages, [weather]).prompt(shoal.Tokenizer.load(smol)._vocabulary).text
    with shoal.Engine(smol) as engine:
        answer = engine.generate([prompt], shoal.Sampling(temperature=0, max_tokens=20))[0].text
    assert "sunny" in answer and "<tool" not in answer


SWITCH = "{{ enable_thinking if enable_thinking is defined else 'unset' }}"
EFFORT = "{{ reasoning_effort | default('medium') }}"
PICKY = (
    "{% if reasoning_effort is defined and reasoning_effort not in ['no_think', 'low', 'high'] %}"
    "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}"
)


@pytest.mark.parametrize(
    ("template", "think", "budget", "expected"),
    [
        (SWITCH, None, None, "unset"),
        (SWITCH, "medium", None, "True"),
        (SWITCH, "minimal", None, "False"),
        (SWITCH, True, 0, "False"),
        (EFFORT, "xhigh", None, "high"),
        (EFFORT, False, None, "low"),
        (EFFORT, "brand new", None, "medium"),
        (PICKY, "medium", None, "high"),
        (PICKY, "minimal", None, "low"),
        (PICKY, False, None, "no_think"),
        ("{{ 'on' if thinking else 'off' }}", "low", None, "on"),
        ("{{ thinking_budget }}", True, 512, "512"),
        ("plain", "high", 1024, "plain"),
    ],
)
def test_hints_about_reasoning_go_to_the_nearest_that_the_template_has(render, template, think, budget, expected):
    assert render(template, [says("user", "Go")], think=think, thinking_budget=budget) == expected
