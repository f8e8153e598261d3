"""Checks a request against its model, and makes its choices."""

import hashlib
import math
import secrets
from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import replace
from itertools import islice, zip_longest

from shoal._errors import ContextError, RequestError
from shoal.backends.contract import (
    PoolReadout,
    SamplingParams,
)
from shoal.engine.choices import (
    BaselineScorer,
    Choice,
    ContinuationScorer,
    Generation,
    LabelScorer,
    OutputRules,
    Pooler,
    mask_of,
)
from shoal.engine.discouraging import bias_rules
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.pictures import PromptPictures
from shoal.engine.request import (
    Baseline,
    ContinuationRequest,
    GenerateRequest,
    PoolRequest,
    Request,
    ScoreRequest,
    check_count,
    check_purpose,
    prediction_tokens,
    sampling_constraint,
    sampling_value,
)
from shoal.engine.scheduling.prediction import as_characters
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup
from shoal.models.spec import ModelSpec, Sample
from shoal.options.sampling import SAMPLING_DEFAULTS, Sampling
from shoal.text.tokenizers.vocabulary import check_tokens

# A template may open the reply with a few tokens, such as <think>, that it leaves out once the reply is history.
_GENERATION_PROMPT_TOKENS = 8


def make_choices(request: Request, model: LoadedModel) -> tuple[SequenceGroup, list[Choice]]:
    """Check a request against a model, and make its choices. It may compile a grammar, so call it off the step loop."""
    spec = model.card.spec
    check_purpose(model, request.purpose if isinstance(request, PoolRequest) else "generate")
    check_count(sum(request.counts), 1)
    for index, prompt in enumerate(request.prompts):
        if not prompt:
            raise RequestError("prompt is empty, and this model adds no start token; give it some text", "prompt")
        needs_room = isinstance(request, GenerateRequest) and _sampling_of(request, index).max_tokens != 0
        if len(prompt) + needs_room > model.ctx_size:
            raise ContextError(len(prompt), model.ctx_size)
        check_tokens(prompt, spec.vocabulary, "prompt")

    group = SequenceGroup(request.priority, request.sender, request.uses_cache, spec.causal)
    if adapter := model.find_adapter(request.adapter):
        group.adapter, group.added_embeddings = adapter.slot, adapter.embedding.rows if adapter.embedding else None
    group.salt = _cache_salt(request, (adapter.digest if adapter else b"") + model.cache_epoch)
    prompts = [array("i", prompt) for prompt in request.prompts]
    choices: list[Choice]
    if isinstance(request, GenerateRequest):
        choices = list(_generations(request, model, group, prompts))
    elif isinstance(request, ScoreRequest):
        choices = list(_label_scorers(request, model, group, prompts))
    elif isinstance(request, ContinuationRequest):
        choices = list(_continuation_scorers(request, model, group, prompts))
    else:
        assert isinstance(request, PoolRequest)
        choices = list(_poolers(request, spec, group, prompts))

    remaining = iter(choices)
    for index, (tokens, count) in enumerate(zip(prompts, request.counts, strict=True)):
        branches = _likely_branches(tokens, model.vocabulary.end_tokens)
        pictures = request.pictures[index] if request.pictures else ()
        placed = PromptPictures(pictures, tokens, spec.pictures) if pictures and spec.pictures else None
        for choice in islice(remaining, count):
            choice.sequence.likely_branches, choice.pictures = branches, placed
            if placed:
                placed.attach(choice.sequence, keep_whole=spec.unsplit_tokens > 0)
    return group, choices


def _cache_salt(request: Request, of_model: bytes) -> bytes:
    if not request.uses_cache:
        return secrets.token_bytes(32)
    return hashlib.sha256(repr((of_model, request.sender.cache_owner, request.sender.cache_salt)).encode()).digest()


def _generations(
    request: GenerateRequest, model: LoadedModel, group: SequenceGroup, prompts: "list[array[int]]"
) -> Iterator[Generation]:
    known, first = dict[int, OutputRules](), 0  # by the identity of a `Sampling`
    for index, tokens in enumerate(prompts):
        sampling = _sampling_of(request, index)
        if not (rules := known.get(id(sampling))):
            rules = known[id(sampling)] = _output_rules(replace(request, sampling=sampling), model)
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        max_tokens, available = sampling_value("max_tokens", sampling, model), model.ctx_size - len(tokens)
        limit = available if max_tokens is None else min(available, max_tokens)
        for number in range(sampling.n):
            sequence = Sequence(group, tokens, next_unscored=0 if sampling.prompt_logprobs else None)
            yield Generation(first + number, sequence, rules, seed=seed, number=number, limit=limit)
        first += sampling.n


def _sampling_of(request: GenerateRequest, prompt: int) -> Sampling:
    return request.samplings[prompt] if request.samplings else request.sampling


def _output_rules(request: GenerateRequest, model: LoadedModel) -> OutputRules:
    sampling, vocabulary, size = request.sampling, model.vocabulary, model.card.spec.vocabulary
    check_tokens(sampling.logit_bias, size, "logit_bias")
    check_tokens(sampling.stop_token_ids, size, "stop_token_ids")
    check_tokens(sampling.allowed_token_ids or (), size, "allowed_token_ids")
    banned = {token: -math.inf for token in vocabulary.config.suppressed if 0 <= token < size}
    params = SamplingParams(
        bias=banned | dict(sampling.logit_bias),
        repetition_window=sampling.repetition_window,
        logprobs=sampling.top_logprobs if sampling.logprobs or sampling.top_logprobs else None,
        ranked_targets=request.ranked_prompt,
        **{name: getattr(sampling, name) for name in ("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold")},
        **{name: sampling_value(name, sampling, model) for name in SAMPLING_DEFAULTS},
    )
    constraint = request.constraint or sampling_constraint(sampling)
    # Under a constraint an end token means that the output is complete, so it always ends the answer.
    end_tokens = vocabulary.end_tokens if constraint or not sampling.ignore_eos else frozenset()
    stops = sampling.stop or (() if constraint or sampling.ignore_eos else vocabulary.config.preset.stops)
    reasoning = request.reply.reasoning_rules
    tracks_reasoning = reasoning and (stops or reasoning.budget is not None)
    stop_tokens = end_tokens | frozenset(sampling.stop_token_ids)
    return OutputRules(
        params=params,
        vocabulary=vocabulary,
        stops=stops,
        stop_tokens=stop_tokens,
        matcher=model.grammars.compile(constraint) if constraint else None,
        starts_text=request.starts_text and not constraint,
        line_limits=request.line_limits,
        reasoning=reasoning if tracks_reasoning else None,
        shown_tokens=request.shown_tokens(vocabulary),
        keeps_stop=sampling.include_stop_str_in_output,
        min_tokens=sampling.min_tokens,
        bias_rules=bias_rules(sampling, vocabulary, [token for token in stop_tokens if token < size]),
        allowed=mask_of(sampling.allowed_token_ids, size) if sampling.allowed_token_ids else b"",
        prediction=as_characters(prediction_tokens(request.prediction, model)),
    )


def _label_scorers(
    request: ScoreRequest, model: LoadedModel, group: SequenceGroup, prompts: "list[array[int]]"
) -> list[LabelScorer]:
    """One for each prompt, and then one for each baseline whose scores aren't known."""
    internal: list[LabelScorer] = []
    scores: dict[Baseline | None, Items[float]] = {None: ()}
    for baseline in dict.fromkeys(filter(None, request.baselines)):
        key = hashlib.sha256(group.salt + baseline.prompt.tobytes() + repr(baseline.labels).encode()).digest()
        if (known := model.baselines.get(key)) is None:
            sequence, index = Sequence(group, baseline.prompt), len(prompts) + len(internal)
            internal.append(scorer := BaselineScorer(index, sequence, baseline.labels, model.baselines, key))
            known = scorer.scores
        scores[baseline] = known
    given = zip_longest(prompts, request.labels, request.baselines)
    own = [
        LabelScorer(i, Sequence(group, tokens), labels, scores[each]) for i, (tokens, labels, each) in enumerate(given)
    ]
    return own + internal


def _continuation_scorers(
    request: ContinuationRequest, model: LoadedModel, group: SequenceGroup, prompts: "list[array[int]]"
) -> Iterator[ContinuationScorer]:
    for index, (tokens, continuations) in enumerate(zip(prompts, request.continuations, strict=True)):
        for each in continuations:
            if not each:
                raise RequestError("a continuation has no tokens; give it some text", "continuations")
            if (length := len(tokens) + len(each) - 1) > model.ctx_size:
                raise ContextError(length, model.ctx_size)
            check_tokens(each, model.card.spec.vocabulary, "continuations")
        yield ContinuationScorer(index, Sequence(group, tokens), continuations, with_all=request.with_distributions)


def _poolers(
    request: PoolRequest, spec: ModelSpec, group: SequenceGroup, prompts: "list[array[int]]"
) -> Iterator[Pooler]:
    assert not isinstance(spec.readout, Sample)
    for index, tokens in enumerate(prompts):
        rows = len(tokens) if spec.outputs_every_row else 1
        second_text = request.second_texts[index] if request.second_texts else 0
        yield Pooler(index, Sequence(group, tokens), PoolReadout(spec.readout, rows, second_text))


def _likely_branches(prompt: "array[int]", end_tokens: frozenset[int]) -> tuple[int, ...]:
    """Where later prompts may diverge from this one: after its first message, and before its generation prompt."""
    first_end = min((prompt.index(token) + 1 for token in end_tokens if token in prompt), default=0)
    return first_end, max(0, len(prompt) - _GENERATION_PROMPT_TOKENS)
