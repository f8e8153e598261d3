"""Learns what steps cost, to size them by time and to tell when drafts pay. It never changes an output."""

from shoal.backends.common.disk_parts import mixtures_in
from shoal.backends.contract import OnDisk
from shoal.engine.scheduling.scheduler import Budget
from shoal.models.spec import Model, ModelSpec

_STREAMING_SECONDS = 0.2  # the target for a step while others wait on it for their next token
_PREFILL_SECONDS = 0.4  # the target while only a new request or a cancellation could be waiting
_EFFICIENT_TOKENS = 64  # from which unpacking the weights is a small part of a step
_LONGEST_SECONDS = 1.2  # a prefill-only step may take this long to reach `_EFFICIENT_TOKENS`
_MIN_CHUNK = 8
_MIN_MEASURED_TOKENS = 16  # smaller steps are bound by memory, and say little of what a token costs
_ATTENTION_PENALTY = 2  # the cost of attention's 16-bit multiply-add over a matmul's 8-bit one
_READING_TOKENS = 6  # a first guess of the time that reading the weights adds to a decode step, in prompt tokens
_REMEMBERED_STEPS = 256  # a size of step that has not run for so long is guessed again, and so gets another try
_RECOMPUTED_SHARE = 0.7  # the share of drafts that are accepted, which a recurrent model computes again

# With experts on the disk, any step with a prompt reads them all. Its target is then a multiple of that sweep's time.
_AWAITED_SWEEPS, _UNAWAITED_SWEEPS = 1.5, 8
_LEAST_SWEEPING_TOKENS = 128
_DRAFT_READING = 0.6  # the share of a token's reading that a draft needs too, if it has its experts to itself


def max_prompt_tokens(spec: ModelSpec) -> int:
    """The most prompt tokens in one step."""
    return 256 if spec.causal else max(spec.context, 512)


class _DecodeTimes:
    """What the decode steps of one batch size take, by their number of drafts."""

    def __init__(self, seconds: float, *, has_plain_step: bool) -> None:
        self.has_plain_step = has_plain_step  # if not, the time without drafts is an estimate
        self._seconds = {0: seconds}
        self._last_run: dict[int, int] = {}
        self._steps = 0

    def seconds(self, drafts: int, token_seconds: float = 0.0) -> float:
        """A count that has not been measured gets a low guess, since waiting on memory hides some arithmetic."""
        below = max(each for each in self._seconds if each <= drafts)
        return self._seconds[below] + (drafts - below) * token_seconds / 2

    def observe(self, drafts: int, seconds: float, token_seconds: float) -> None:
        self._steps += 1
        self._last_run[drafts] = self._steps
        expected = self._seconds.setdefault(drafts, min(seconds, 1.5 * self.seconds(drafts, 2 * token_seconds)))
        # Most of a surprise comes from the context's length or the machine's load, and so holds for every size.
        surprise = min(max(seconds / expected, 0.25), 4)
        self._seconds = {
            size: old * surprise ** (0.3 if size == drafts else 0.2)
            for size, old in self._seconds.items()
            if not size or self._steps - self._last_run[size] < _REMEMBERED_STEPS
        }


class Pacer:
    def __init__(
        self,
        model: Model,
        threads: int,
        min_tokens: int = _MIN_MEASURED_TOKENS,
        on_disk: OnDisk | None = None,
        prompt_tokens: int = 0,
    ) -> None:
        """A step may always have `min_tokens` prompt tokens, however long they take, and at most `prompt_tokens`."""
        spec, self._min_tokens = model.spec, min_tokens
        self._unchunked, self._tokens = (
            not spec.causal,
            on_disk.prompt_tokens if on_disk else prompt_tokens or max_prompt_tokens(spec),
        )
        self._sweep_seconds = on_disk.sweep_seconds if on_disk else 0.0
        chosen = (each.routing.active / len(each.experts) for each in mixtures_in(model.layers))
        self._unchosen = 1 - min(chosen, default=1.0)  # the share of a layer's experts that a token doesn't use
        attending = [layer.heads for layer in model.layers if layer.heads and not layer.heads.window]
        per_position = sum(heads.count * (heads.size + heads.value_size) for heads in attending)  # multiply-adds
        self._attention_crossover = model.active_parameters / max(per_position * _ATTENTION_PENALTY, 1)
        self._is_recurrent = any(layer.state_size for layer in model.layers)
        self._token_seconds = model.active_parameters / (threads * 80e9)  # a guess, until a step is measured
        self._is_measured = False
        self._decode_times: dict[int, _DecodeTimes] = {}  # by batch size

    def budget(self, decodes: int, *, is_awaited: bool = True) -> Budget:
        """`is_awaited` says whether someone waits for each token of a decode, as for a stream's."""
        cost = (_STREAMING_SECONDS if decodes else _PREFILL_SECONDS) / self._token_seconds
        if self._sweep_seconds:
            sweeps = _AWAITED_SWEEPS if decodes and is_awaited else _UNAWAITED_SWEEPS
            cost = max(cost, sweeps * self._sweep_seconds / self._token_seconds, _LEAST_SWEEPING_TOKENS)
        if not decodes:
            cost = max(cost, min(_EFFICIENT_TOKENS, _LONGEST_SECONDS / self._token_seconds))
        cost = max(cost - decodes, cost / 2, self._min_tokens)
        return Budget(min(cost, 1e6), self._tokens, self._attention_crossover, _MIN_CHUNK, self._unchunked)

    def draft_threshold(self, decodes: int) -> float:
        """The chance of acceptance below which no draft saves time, whatever noisy step times may suggest.

        A draft costs a fifth of a prompt token while the step waits on memory. That rises to 1.5 as arithmetic
        fills the step, since its row also pays for the head and the sampler.
        """
        arithmetic = self._token_seconds * decodes / self.decode_seconds(decodes)
        reading = _DRAFT_READING * self._unchosen**decodes if self._sweep_seconds else 0.0
        return max((0.2 + 1.3 * arithmetic + self._is_recurrent) * arithmetic, reading)

    def decode_seconds(self, decodes: int) -> float:
        return self._times(decodes).seconds(0)

    def verifying_seconds(self, decodes: int, drafts: int) -> float:
        """The time that this many drafts add to a step."""
        rows, times = round(drafts * (1 + _RECOMPUTED_SHARE * self._is_recurrent)), self._times(decodes)
        return max(0.0, times.seconds(rows, self._token_seconds) - times.seconds(0))

    def observe(self, seconds: float, cost: float, *, spans: int, tokens: int, drafted: bool = False) -> None:
        if tokens == spans or drafted:
            times = self._decode_times.get(spans)
            if times and (tokens > spans or times.has_plain_step):
                times.observe(tokens - spans, seconds, self._token_seconds)
            else:  # the first step with drafts gives an estimate, which the first one without replaces
                share = (_READING_TOKENS + spans) / (_READING_TOKENS + tokens)
                self._decode_times[spans] = _DecodeTimes(seconds * share, has_plain_step=tokens == spans)
        if tokens > spans and tokens >= _MIN_MEASURED_TOKENS:
            average = _moving_average(self._token_seconds, seconds / cost)
            if seconds < _UNAWAITED_SWEEPS / 2 * self._sweep_seconds:  # it may have spent most of that on the disk
                average = min(self._token_seconds, seconds / cost)
            # A first step may be slow for being the first, but a quick one shows that the guess was too high.
            self._token_seconds = average if self._is_measured else min(average, seconds / cost)
            self._is_measured = True

    def _times(self, decodes: int) -> _DecodeTimes:
        """A batch size that has not run yet gets a guess, so that its first step can draft."""
        guess = self._token_seconds * (_READING_TOKENS + decodes)
        return self._decode_times.get(decodes) or _DecodeTimes(guess, has_plain_step=False)


def _moving_average(old: float, new: float) -> float:
    # One stalled step shouldn't undo what many have shown.
    return 0.7 * old + 0.3 * min(new, 4 * old)
