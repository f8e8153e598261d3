"""A model whose reply is a function of its prompt's text. Only logits are changed: caches and masks are real."""

import itertools
import json
from dataclasses import dataclass, replace

from shoal.api.middleware import RequestContext
from shoal.api.service import Service
from shoal.backends.sampling.sampler import Sampler


def hermes_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@dataclass
class Turn:
    prompt: str
    reply: str
    context: RequestContext | None = None

    @property
    def prompt_tokens(self):
        return self.context.prompt_tokens

    @property
    def cached_tokens(self):
        return self.context.cached_tokens


class ScriptedChat:
    """Set `reply` to a text, or to a function of the prompt. `turns` has every request that a server has generated."""

    def __init__(self, monkeypatch):
        self.reply, self.turns = "Yes.", []
        scripts, seeds, generate = {}, itertools.count(), Service.generate

        async def scripted_generate(service, lease, build):
            turn = Turn("", "")

            def scripted_build(model):
                request, vocabulary, seed = build(model), model.vocabulary, next(seeds)
                turn.prompt = b"".join(map(vocabulary.piece, request.prompts[0])).decode()
                turn.reply = self.reply(turn.prompt) if callable(self.reply) else self.reply
                scripts[seed] = [*vocabulary.encode(turn.reply, add_special=False), max(vocabulary.end_tokens)]
                return replace(request, sampling=replace(request.sampling, seed=seed))

            generation = await generate(service, lease, scripted_build)
            turn.context = generation.context
            self.turns.append(turn)
            return generation

        starts, real_sample = {}, Sampler.sample

        def sample(sampler, logits, readout, position, accepted):
            script, logits = scripts[readout.seed], logits.copy()
            logits[script[min(position - starts.setdefault(readout.seed, position), len(script) - 1)]] += 1000
            return real_sample(sampler, logits, readout, position, accepted)

        monkeypatch.setattr(Service, "generate", scripted_generate)
        monkeypatch.setattr(Sampler, "sample", sample)
        monkeypatch.setattr(Sampler, "sample_rows", lambda *_: {})

    @property
    def prompt(self):
        return self.turns[-1].prompt
