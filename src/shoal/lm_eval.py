"""lm-evaluation-harness's back end `shoal`. `python -m shoal.lm_eval` is the `lm_eval` command with it registered."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from shoal._errors import RequestError
from shoal._host.installing import install_command
from shoal.engine.prompts import with_chat_options
from shoal.library import arguments
from shoal.library.engine import Engine
from shoal.library.scoring import start_token
from shoal.options.sampling import Sampling
from shoal.text.chat.conversation import Conversation

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError:
    raise ModuleNotFoundError(f"lm-eval is not installed; run `{install_command('lm-eval')}`") from None

_MAX_NEW_TOKENS = 256  # lm-eval's default
# A task names what it changes, so the checkpoint's own defaults must not apply.
_PLAIN = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@register_model("shoal")
class ShoalLM(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a model's name, or an `Engine` that is loaded already. Other keywords go to `Engine`.

    `batch_size` and `max_batch_size` are taken and have no effect, since the engine forms its own batches.
    """

    def __init__(
        self,
        pretrained: str | Engine,
        *,
        peft: str | None = None,
        adapter: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = _MAX_NEW_TOKENS,
        add_bos_token: bool | None = None,
        enable_thinking: bool | str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        think_end_token: str | None = None,
        seed: int = 1234,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if "backend" in options and device:  # lm-eval's command passes cuda:0 on any machine
            options["device"] = None if options["backend"] in ("auto", "cpu") else device
        if "quant" in options and options["quant"] is None:  # as it reads quant=none
            options["quant"] = "none"
        self.engine = pretrained if isinstance(pretrained, Engine) else Engine(pretrained, **options)
        if peft:
            self.engine.add_adapter(adapter := adapter or "peft", peft, replace=True)
        model, self._adapter, self._seed = self.engine._runner.model, adapter, seed
        self._vocabulary, self._adds_bos, self._think_end = model.vocabulary, add_bos_token, think_end_token
        self._chat = arguments.chat_options(enable_thinking, chat_template_args)
        self.max_length, self.max_gen_toks = min(max_length or model.ctx_size, model.ctx_size), max_gen_toks
        self._encode = lru_cache(4)(self._encoded)  # a context comes again for each of its choices

    @property
    def eot_token_id(self) -> int:
        name = self._vocabulary.config.special_tokens.get("eos_token")
        return self._vocabulary.token_id(name or "") or self.prefix_token_id

    @property
    def prefix_token_id(self) -> int:
        return start_token(self._vocabulary)

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keeps rendered prompts under this name."""
        settings = repr((self.chat_template(True), self._vocabulary.config.special_tokens, self._chat.chat_options()))
        return f"shoal-{hashlib.sha256(settings.encode()).hexdigest()[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        """It goes into the `config` of the results."""
        return {"shoal": self.engine._runner.model.provenance_with(self._adapter).fields()}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise RequestError("the shoal back end uses a model's default template; pass another as chat_template")
        return self._vocabulary.config.templates.get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        conversation = Conversation(chat_history, continues=not add_generation_prompt)
        return with_chat_options(conversation, self._chat).prompt(self._vocabulary).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._encode(string, self._adds_bos if add_special_tokens is None else add_special_tokens)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            [make_disjoint_window(each) for each in get_rolling_token_windows(tokens, prefix, self.max_length, 1)]
            for tokens, prefix in ((self.tok_encode(each.args[0]), self.prefix_token_id) for each in requests)
        ]
        flat = [(None, context, rest) for own in windows for context, rest in own]
        scores = iter(self._loglikelihood_tokens(flat, disable_tqdm=disable_tqdm))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, samplings, stops = [], [], []
        for number, (context, given) in enumerate(each.args for each in requests):
            settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
            limit, _ = settings.pop("max_gen_toks"), settings.pop("do_sample", None)
            stops.append([each for each in settings.pop("until") if each])
            if unknown := settings.keys() - Sampling.__annotations__:
                raise RequestError(f"the task sets {min(unknown)}, which Shoal's Sampling lacks; leave it out")
            if limit >= self.max_length:
                raise RequestError(f"max_gen_toks is {limit:,}, which leaves no room for a prompt; raise max_length")
            prompts.append(self.tok_encode(context)[limit - self.max_length :] or [self.prefix_token_id])
            # Repeats of one prompt must differ, and a stop string must not end the reasoning.
            own = {"seed": self._seed + number, "max_tokens": limit, "stop": () if self._think_end else stops[-1]}
            shows_marker = {"skip_special_tokens": False} if self._think_end else {}
            samplings.append(Sampling(**{**_PLAIN, "temperature": 0.0, **own, **shows_marker, **settings}))
        results = self.engine.generate(prompts, samplings, adapter=self._adapter, progress=not disable_tqdm)
        return [
            postprocess_generated_text(result.text, stop, self._think_end)
            for result, stop in zip(results, stops, strict=True)
        ]

    def _encoded(self, text: str, add_special: bool | None) -> list[int]:
        """By default it adds what the tokenizer does, unless a chat template has put that there."""
        tokens, bos = self._vocabulary.encode(text, add_special=False), self._vocabulary.surrounding_tokens[0]
        bos = [] if add_special is False else bos or ([self.prefix_token_id] if add_special else [])
        return tokens if tokens[: len(bos)] == bos else bos + tokens

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        """A context that is too long loses its start, as in lm-eval's other back ends."""
        items = [
            (context[min(len(continuation) - self.max_length - 1, -1) :], [continuation] if continuation else [])
            for _, context, continuation in requests
        ]
        scores = self.engine.score_many(items, adapter=self._adapter, progress=not disable_tqdm)
        return [(own[0].logprob, own[0].is_greedy) if own else (0.0, True) for own in scores]


def main() -> None:
    from lm_eval.__main__ import cli_evaluate
    from pytablewriter import MarkdownTableWriter

    # The last pytablewriter that installs beside Shoal's chardet has another name for the headers that lm-eval sets.
    if not hasattr(MarkdownTableWriter, "headers"):
        MarkdownTableWriter.headers = MarkdownTableWriter.header_list
    cli_evaluate()


if __name__ == "__main__":
    main()
