import json
from pathlib import Path

import pytest

import shoal
from shoal._errors import RequestError
from shoal.text.chat.reply_plan import ReplyOptions, plan_reply
from shoal.text.chat.tools import Tool
from shoal.text.constraints import gbnf
from shoal.text.constraints.constraint import Constraint
from tests.support.chats.grammars import GRAMMARS, allowed, count_valid, verdict
from tests.support.models import END

RECORDED = json.loads((Path(__file__).parents[2] / "expected" / "grammars.json").read_text())


@pytest.fixture
def compiled(grammars):
    return lambda grammar: grammars.compile(Constraint.from_gbnf(grammar, "grammar"))


@pytest.mark.parametrize("searches", [True, False], ids=["chosen lexemes", "single characters"])
def test_strings_are_accepted_and_rejected_as_by_llama_cpp(grammars, monkeypatch, searches):
    if not searches:
        monkeypatch.setattr(gbnf, "_MAX_WORK", 0)
    assert [each["grammar"] for each in RECORDED[: len(GRAMMARS)]] == GRAMMARS
    for each in RECORDED:
        matcher = grammars.compile(Constraint(gbnf.to_lark.__wrapped__(each["grammar"]), "grammar"))
        assert {text: verdict(matcher, text) for text in each["verdicts"]} == each["verdicts"], each["grammar"]


def test_a_rule_that_could_go_on_can_also_end(compiled):
    matcher = compiled('root ::= body "!"\nbody ::= [^\\n]+')
    assert [verdict(matcher, text) for text in ("Hello!", "Hi! You!", "Hi")] == ["accepted", "accepted", "unfinished"]


def test_free_text_stays_one_lexeme_where_nothing_overlaps_it():
    text = gbnf.to_lark('root ::= string | "[" root "]"\nstring ::= "\\"" [^"]* "\\""')
    assert [line[:2] for line in text.splitlines() if line.endswith("{0,}")] == ["T_"]


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= "a" more | "(" root ")" | "."\nmore ::= "b" root', "ab" * 15_000 + "."),
        ("root ::= " + '("a" ' * 256 + ")?" * 256, "a" * 256),
        ("start: r0\n" + "".join(f'r{n}: "a" r{n + 1}?\n' for n in range(8000)) + 'r8000: "b"', "aa"),
        ('root ::= root "a" | under_score\nunder_score ::= "b"', "baa"),
        ('start: "a"+', "aa"),
    ],
    ids=["long recursion", "deep brackets", "long chain in lark", "beyond llama.cpp", "lark"],
)
def test_unusual_grammars_run(compiled, grammar, text):
    assert count_valid(compiled(grammar), [*text.encode(), END]) == len(text) + 1


def test_a_token_is_matched_by_its_name(compiled):
    matcher = compiled('root ::= <s> (!<s>)* <s> "a"')
    assert count_valid(matcher, [258, 256, 97, 258, 97, END]) == 6
    assert count_valid(matcher, list(b"<s>")) == 0
    matcher.accept(258)
    assert END not in allowed(matcher)


def test_a_grammar_works_inside_another(grammars):
    inner = Constraint.from_gbnf('root ::= [a-z]+ "s" | "(" root ")" | <[48]>', "grammar")
    matcher = grammars.compile(Constraint(f'start: "<call>" | rule_0\nrule_0: {inner.rule}', "tools"))
    assert {verdict(matcher, text) for text in ("<call>", "(cats)", "(0)")} == {"accepted"}
    assert verdict(matcher, "(cat)") == 4


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start ::= "a"', "no rule named root"),
        ("root ::= other", "root uses other, which is not defined"),
        ('root ::= "a"\n  | "b"', "line 2 needs a rule's name"),
        ('root ::= "a', 'needs a closing " at its end'),
        (r"root ::= [\d]", "needs an escape"),
        ('root ::= ("a"', r"needs \)"),
        ("root ::= *", "the end of the line"),
        ('root ::= "a"{3,2}', "needs counts"),
        ('root ::= "a"{2001}', "at most 2000"),
        ('root ::= "a" root', "no text matches root"),
        ("root ::= <think>", "<think> is not one token"),
        ("root ::= <[999]>", "matches no token"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda each: each[:30],
)
def test_a_bad_grammar_is_refused_with_its_fault(compiled, grammar, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        compiled(grammar)
    assert caught.value.setting == "grammar"


@pytest.mark.parametrize("tools", [(), [Tool("f")]], ids=["alone", "beside tools"])
@pytest.mark.parametrize(
    ("prefill", "rest"),
    [
        ("", "Hm (!</think>\n\n(Hi! You!)"),
        ("(Hi", "!)"),
        ("<think>Hm</think>\n\n(Hi", "!)"),
        ("<think>H", "m</think>\n\na!"),
    ],
)
def test_a_grammar_applies_to_the_answer_after_reasoning(tiny, grammars, tools, prefill, rest):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    content = Constraint.from_gbnf('root ::= [^\\n(<]+ "!" | "(" root ")"', "grammar")
    options = ReplyOptions(tools=tools, content_constraint=content, prefill=prefill)
    plan = plan_reply(shoal.Tokenizer.load(tiny)._vocabulary, template, "<|im_start|>assistant\n", options)
    matcher, rest = grammars.compile(plan.constraint), ("" if prefill else "<think>") + rest
    assert (verdict(matcher, rest), verdict(matcher, rest[:-1])) == ("accepted", "unfinished")
