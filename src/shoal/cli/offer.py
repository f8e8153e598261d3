"""Offers the models that fit this machine, to a command that was given none."""

import sys

from shoal import _host
from shoal._errors import RequestError
from shoal._host import format_bytes
from shoal.backends import select
from shoal.backends.common.sizing import WORKING_BYTES
from shoal.catalog.listing import ModelCard, downloaded_cards
from shoal.catalog.suggestions import SUGGESTIONS
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.cli import print_table
from shoal.options import ModelOptions


def choose_model(options: ModelOptions) -> str:
    """On a terminal, ask which. Elsewhere, list them and raise."""
    offers = _offers(options)
    if not offers:
        raise RequestError("no model was named, and none of the usual ones fits the free memory; name a small one")
    rows = [(str(number), name, note) for number, (name, note) in enumerate(offers.items(), 1)]
    print("These models fit this machine:", file=sys.stderr)
    print_table(rows, file=sys.stderr)
    if not sys.stdin.isatty():
        raise RequestError("no model was named; give one of those, or any other")
    print("A number or a name, or Enter for the first: ", end="", file=sys.stderr, flush=True)
    answer = input().strip() or "1"
    return next((name for number, name, _ in rows if number == answer), answer)


def _offers(options: ModelOptions) -> dict[str, str]:
    """Each model's name and a note. Those that are here come first, the largest first."""
    runtime = select.choose(options)
    memory = options.capped(_host.free_memory()) + sum(card.device_memory() or 0 for card in runtime.cards())

    def fits(card: ModelCard) -> bool:
        is_quantised_here = card.container == "safetensors" and card.format in FLOAT_FORMATS and options.quant != "none"
        return (card.parameters * 34 / 32 if is_quantised_here else card.size) + WORKING_BYTES <= memory

    cards = sorted(downloaded_cards().items(), key=lambda each: -each[1].parameters)
    here = {name: f"{card.parameter_size}, downloaded" for name, card in cards if card.spec.generates and fits(card)}
    return here | {
        each.name: f"{format_bytes(each.size)} to download. {each.summary}"
        for each in SUGGESTIONS
        if each.name not in here and each.memory(options.quant, as_floats=runtime.holds_floats) <= memory
    }
