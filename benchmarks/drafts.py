"""What drafts gain and cost on SmolLM2-1.7B Q4_K_M, against the same engine without them.

python -m benchmarks.drafts [schema] [earlier] [prediction] [draft_model] [batch]

The sides take each prompt in turn, and must give the same tokens. Each prompt has a cache salt of its own, so it
drafts from no earlier answer but the one that `earlier` gives it.
"""

import json
import secrets
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.timing import timed
from shoal import Engine, Result, Sampling
from shoal.engine.prompts import chat_request
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.scheduling.drafts import Drafter, TextDrafter
from shoal.engine.scheduling.fairness import Sender
from shoal.text.chat.conversation import Conversation

TARGET, SMALL = "1.7B-Q4_K_M", "135M-Q4_0"
GREEDY = Sampling(max_tokens=100, temperature=0)

TICKET_FIELDS = {
    "customer_full_name": {"type": "string", "maxLength": 40},
    "primary_issue_category": {"enum": ["billing_and_payments", "shipping_and_delivery", "account_access_problem"]},
    "customer_sentiment_assessment": {"enum": ["clearly_frustrated", "neutral_or_unclear", "pleased_with_service"]},
    "recommended_next_action": {"enum": ["issue_full_refund", "escalate_to_specialist", "reply_with_instructions"]},
    "requires_manager_approval": {"type": "boolean"},
    "estimated_days_to_resolve": {"type": "integer", "minimum": 0, "maximum": 30},
    "one_sentence_summary": {"type": "string", "maxLength": 100},
}
TICKET = {"type": "object", "properties": TICKET_FIELDS, "required": list(TICKET_FIELDS), "additionalProperties": False}
TICKETS = [
    "This is Maria Okafor. You charged my card twice for one order, and nobody answers the phone.",
    "Hi, Tom Lindqvist here. My parcel has said 'in transit' for nine days. Where is it?",
    "I love the new app, but the link to reset my password never arrives. Thanks, Priya Nair",
    "The lamp came with a cracked shade. I'd like my money back. Regards, Jonas Weber",
]
# An earlier prompt, and the one that is timed.
ALIKE = [
    [f"Write a Python function that reads a CSV file and returns the {each} of a column." for each in ("sum", "mean")],
    [f"Write a short email to {each} that moves our meeting." for each in ("Anna on Monday", "Ben on Friday")],
    [f"How do I install {each} on Ubuntu? Give the steps." for each in ("nginx", "Redis")],
    [f"Write a SQL query for the ten {each} with the most orders, and explain it." for each in ("customers", "shops")],
]
CODE = '''def summarise(orders, tax_rate):
    """Return the total, the tax and the largest order."""
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    tax = round(total * tax_rate, 2)
    print(f"{len(orders)} orders, {total} before tax")
    return {"total": total, "tax": tax, "largest": largest}
'''
EDITS = ["Rename the variable `total` to `subtotal`", "Round the tax to three places", "Remove the call of `print`"]
OPEN_ENDED = [
    "Write a short story about a lighthouse keeper who finds something on the beach.",
    "Why is the sky blue?",
    "Give me some advice on learning a new language.",
    "What should I see on a first visit to Lisbon?",
]
TOPICS = "tides bread chess glaciers jazz bees maps sleep trains paper volcanoes tea bridges owls clocks salt"


@dataclass(frozen=True)
class Case:
    prompt: str
    sampling: Sampling = GREEDY
    prediction: str = ""
    earlier: str = ""  # a prompt that the drafting side answers first


@cache
def engine(*, drafts: bool = True, draft: str | None = None) -> Engine:
    return Engine(gguf_file(TARGET), drafts=drafts, draft=draft and gguf_file(draft), ctx_size=2048, kv_tokens=4096)


def answers(side: Engine, prompts: Sequence[str], case: Case, salt: str) -> list[Result]:
    base = GenerateRequest(
        [], case.sampling, streamed=False, prediction=case.prediction, sender=Sender(cache_salt=salt)
    )
    chats = [chat_request(side._runner.model, Conversation([{"role": "user", "content": p}]), base) for p in prompts]
    return join(side._start(replace(chats[0], prompts=[each.prompts[0] for each in chats], pictures=())))


def compare(name: str, drafting: Engine, cases: Iterable[Case]) -> None:
    """Print the speed of decoding over all the cases, and each one's ratio."""
    plain, stats, times = engine(drafts=False), drafting._runner.stats, []
    tokens = drafted = accepted = 0
    for case in cases:
        salt, results = secrets.token_hex(8), []
        if case.earlier:
            answers(drafting, [case.earlier], case, salt)
        drafted, accepted = drafted - stats.drafted_tokens, accepted - stats.accepted_drafts
        for side in (drafting, plain):
            time.sleep(0.2)  # the other side's threads spin for a moment
            results += answers(side, [case.prompt], case, salt)
        drafted, accepted = drafted + stats.drafted_tokens, accepted + stats.accepted_drafts
        if results[0].tokens != results[1].tokens:
            raise SystemExit(f"drafts changed the answer to {case.prompt!r}")
        tokens += len(results[0].tokens) - 1
        times.append([result.usage.completion_seconds for result in results])
    on, off = (tokens / sum(column) for column in zip(*times, strict=True))
    each = ", ".join(f"{without / with_drafts:.2f}" for with_drafts, without in times)
    print(
        f"{name}: {on:.1f} tokens/s against {off:.1f}, {on / off:.2f}x ({each}); "
        f"{accepted} of {drafted} drafts accepted, in {tokens} tokens"
    )


def schema() -> None:
    sampling = replace(GREEDY, max_tokens=200, json_schema=TICKET)
    for name, shown in (("in the prompt", f" Its fields are {json.dumps(TICKET_FIELDS)}"), ("not shown", "")):
        cases = [Case(f"Describe this support ticket in JSON.{shown}\n\n{each}", sampling) for each in TICKETS]
        compare(f"a schema with long keys and enums, {name}", engine(), cases)


def earlier() -> None:
    compare("an answer like an earlier one", engine(), [Case(second, earlier=first) for first, second in ALIKE])


def prediction() -> None:
    """The file is in the prompt, so drafts help without a prediction too."""
    prompts = [f"{edit}, and reply with the whole function.\n\n```python\n{CODE}```" for edit in EDITS]
    for name, text in (("with", CODE), ("without", "")):
        cases = [Case(each, replace(GREEDY, max_tokens=140), text) for each in prompts]
        compare(f"a small edit of a file, {name} a prediction", engine(), cases)


def draft_model() -> None:
    for temperature in (0, 0.8):
        cases = [Case(each, replace(GREEDY, temperature=temperature, seed=0)) for each in OPEN_ENDED]
        compare(f"135M drafting for 1.7B at temperature {temperature}", engine(draft=SMALL), cases)


def batch() -> None:
    """One engine takes the drafters in every order, since two engines' speeds differ by more than drafting costs.

    All rounds share a salt, so a drafter pays for keeping answers. Their seeds differ, and so do the answers.
    """
    prompts, side = [f"Tell me something about {topic}." for topic in TOPICS.split()], engine(draft=SMALL)
    loop = side._runner._loop
    drafters = [Drafter(), TextDrafter(), loop._drafter]

    def run(drafter: Drafter, seed: int) -> float:
        drafter.grammar_threads, loop._drafter = drafters[-1].grammar_threads, drafter
        sampling = Sampling(max_tokens=24, temperature=0.8, seed=seed, ignore_eos=True)
        return timed(lambda: answers(side, prompts, Case("", sampling), "batch"))()

    run(drafters[0], 0)  # computes the prompts
    orders = list(permutations(range(len(drafters)))) * 12
    rounds = [{index: run(drafters[index], seed) for index in order} for seed, order in enumerate(orders, 1)]
    for index, name in enumerate(("drafts from text", "those and a draft model"), 1):
        low, median, high = statistics.quantiles(seconds[index] / seconds[0] - 1 for seconds in rounds)
        print(f"16 open-ended requests, {name}: {median:+.1%} of the time (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    for benchmark in selected(__doc__, schema, earlier, prediction, draft_model, batch):
        benchmark()
