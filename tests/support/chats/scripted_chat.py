"""A model whose reply is a function of its prompt's text. Only logits are changed: caches and masks are real."""

import itertools
import json
from dataclasses import dataclass, replace

from shoal.backends.sampling.sampler import Sampler
from shoal.service.call import Call
from shoal.service.callers import TokenCounts


def hermes_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


@dataclass
class Turn:
    prompt: str
    reply: str
    counts: TokenCounts

    @property
    def prompt_tokens(self):
        return self.counts.prompt_tokens

    @property
    def cached_tokens(self):
        return self.counts.cached_tokens


class ScriptedChat:
    """Set `reply` to a text, or to a function of the prompt. `turns` has every request that a server has generated."""

    def __init__(self, monkeypatch):
        self.reply, self.turns = "Yes.", []
        scripts, seeds, submit = {}, itertools.count(), Call._submit

        def scripted_submit(call, lease, request):
            vocabulary, seed = lease.runner.model.vocabulary, next(seeds)
            prompt = b"".join(map(vocabulary.piece, request.prompts[0])).decode()
            reply = self.reply(prompt) if callable(self.reply) else self.reply
            scripts[seed] = [*vocabulary.encode(reply, add_special=False), max(vocabulary.end_tokens)]
            running = submit(call, lease, replace(request, sampling=replace(request.sampling, seed=seed)))
            self.turns.append(Turn(prompt, reply, running.counts))
            return running

        starts, real_sample = {}, Sampler.sample

        def sample(sampler, logits, readout, position, accepted):
            script, logits = scripts[readout.seed], logits.copy()
            logits[script[min(position - starts.setdefault(readout.seed, position), len(script) - 1)]] += 1000
            return real_sample(sampler, logits, readout, position, accepted)

        monkeypatch.setattr(Call, "_submit", scripted_submit)
        monkeypatch.setattr(Sampler, "sample", sample)
        monkeypatch.setattr(Sampler, "sample_rows", lambda *_: {})

    @property
    def prompt(self):
        return self.turns[-1].prompt
