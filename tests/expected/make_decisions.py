"""Writes the probabilities of labels, from transformers' logits. Each prompt is spelled out here, and run whole.

From the repository's root, with torch and transformers installed:

    python -m tests.expected.make_decisions
"""

import torch
import transformers

from tests.expected.make_expected import load, write
from tests.support.models import SMOL

REVIEW = "The soup was cold, but the staff were kind."
DIARY = "The harbour was quiet that morning, and the boats lay still on the water. " * 14 + "Then it rained."


def choice(instructions, labels):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": label} for label in labels]}


MOODS, TOPICS = ["good", "good enough", "not good", "not sure", "so-so?"], ["food", "café service", "sport"]
LEVELS = [{"label": "low", "description": "no complaint"}, {"label": "medium"}, {"label": "high"}]
ASK = "Answer with one of:"
# (input, question, labels, the user's message)
CASES = [
    (
        REVIEW,
        choice("How was it?", MOODS),
        MOODS,
        f'How was it?\n\n{REVIEW}\n\nHow was it?\n{ASK} "good", "good enough", "not good", "not sure", "so-so?"',
    ),
    (REVIEW, choice("", TOPICS), TOPICS, f'{REVIEW}\n\n{ASK} "café service", "food", "sport"'),
    (
        REVIEW,
        {"type": "score", "instructions": "How angry?", "levels": LEVELS},
        ["low", "medium", "high"],
        f'How angry?\n\n{REVIEW}\n\nHow angry?\n{ASK}\n"low": no complaint\n"medium"\n"high"',
    ),
    (
        DIARY,
        {"type": "predicate", "instructions": "Did it rain?"},
        ["Yes", "No"],
        f'{DIARY}\n\nDid it rain?\n{ASK} "Yes", "No"',
    ),
]


def label_logprob(model, tokenizer, pieces, prompt, label):
    """Its last token has the closing quote, and any token that starts as that one does may stand for it."""
    start, tokens = len(tokenizer.encode(prompt)), tokenizer.encode(f'{prompt} "{label}"')
    table = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    ends = [token for token, piece in enumerate(pieces) if piece.startswith(pieces[tokens[-1]])]
    return sum(table[at - 1, tokens[at]] for at in range(start, len(tokens) - 1)) + table[-1, ends].logsumexp(0)


@torch.no_grad()
def main():
    model, tokenizer, cases = load(SMOL), transformers.PreTrainedTokenizerFast.from_pretrained(SMOL), []
    pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))

    def chances(message, labels):
        chat = [{"role": "user", "content": message}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) + "The answer is"
        return torch.stack([label_logprob(model, tokenizer, pieces, prompt, label) for label in labels]).softmax(0)

    for input, question, labels, message in CASES:
        scores = chances(message, labels)
        if question["type"] == "choice":
            scores /= chances(message.replace(input, "[the text is hidden]"), labels) + 0.1 / len(labels)
        cases.append({"input": input, "question": question, "probabilities": (scores / scores.sum()).tolist()})
    write("decisions.json", {"cases": cases})


if __name__ == "__main__":
    main()
