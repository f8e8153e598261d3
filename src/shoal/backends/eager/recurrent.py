"""A stage's recurrent states, and the convolution and the scans that advance them. All of it is in float32.

All of a step's spans go through a layer together. A scan takes a chunk of each span at a time, as matrix products.
A step of plain decodes takes a shorter path, and leaves its states in one array for the next such step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from shoal.backends.common.step_tables import StepTables
from shoal.backends.contract import CacheLayout, StateUse
from shoal.backends.eager.framework import Array, Framework, RowPool, StepInputs, ToDevice
from shoal.models.parts import Convolution, DeltaRule, StateSpace

_CHUNK = 64  # the most tokens that a scan takes at once
_SHORT_SPAN = 8  # a token and its drafts


@dataclass(frozen=True)
class _DecodeSlots:
    """The slots of a step in which each span has one token, starts from a state, and saves one."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]
    snapshots: tuple[Array, Array] | None  # the spans that save to further slots, and those slots

    @staticmethod
    def of(step: StepTables, to_device: ToDevice) -> "_DecodeSlots | None":
        sources, targets, snapshots = [], [], []
        for index, span in enumerate(step.spans):
            if len(span.tokens) > 1 or not span.state or span.state.source is None or not span.state.saves:
                return None
            slots = {slot for _, slot in span.state.saves}
            sources.append(span.state.source)
            targets.append(span.state.source if span.state.source in slots else span.state.saves[-1][1])
            snapshots += [(index, slot) for slot in slots - {targets[-1]}]
        spans, slots_of = np.array(snapshots, np.int32).reshape(-1, 2).T
        return _DecodeSlots(
            tuple(sources), tuple(targets), (to_device(spans), to_device(slots_of)) if snapshots else None
        )


class _States:
    """One operator's states in one layer. Those that the last decodes wrote reach the pool only when they must."""

    def __init__(self, framework: Framework, slots: int, size: int) -> None:
        self._pool, self._to_device = framework.new_pool((slots, size), float32=True), framework.to_device
        self._slots: tuple[int, ...] = ()
        self._held: Array = None

    def pool(self) -> RowPool:
        """The pool of [slots, values], with every state in it."""
        if self._slots:
            self._pool.rows(max(self._slots) + 1)
            self._pool.write(self._to_device(np.array(self._slots)), self._held.reshape(len(self._slots), -1))
            self._slots, self._held = (), None
        return self._pool

    def read(self, slots: _DecodeSlots, shape: tuple[int, ...]) -> Array:
        if slots.sources == self._slots:
            return self._held
        return self.pool().rows(max(slots.sources) + 1)[self._to_device(np.array(slots.sources))].reshape(-1, *shape)

    def write(self, slots: _DecodeSlots, states: Array, slots_used: int) -> None:
        if slots.targets != self._slots:
            self.pool()
        self._slots, self._held = slots.targets, states
        if slots.snapshots:
            self._pool.rows(slots_used)
            self._pool.write(slots.snapshots[1], states.reshape(len(states), -1)[slots.snapshots[0]])


class Recurrences:
    def __init__(self, framework: Framework, layout: CacheLayout) -> None:
        self._framework, self._xp, self._slots = framework, framework.xp, layout.state_slots
        self._pools: dict[tuple[str, int], _States] = {}  # by operator and layer
        self._vector = cache(lambda tensor: framework.to_device(tensor.dense().ravel(), float32=True))
        self._indices = cache(lambda values: framework.to_device(np.array(values)))
        self._inverse_masks = cache(self._load_inverse_masks)
        self._taps = cache(lambda tensor: framework.to_device(tensor.dense().reshape(tensor.rows, -1).T, float32=True))
        self._updated: Callable[..., Array] = framework.fused(
            lambda state, decay, key, update: state * decay + key * update
        )
        self._log_decay: Callable[..., Array] = framework.fused(
            lambda rate, step, bias: rate * self._softplus(step + bias)
        )

    def begin(self, inputs: StepInputs) -> None:
        if self._slots:
            self._inputs, self._slots_used = inputs, inputs.step.slots_used()

    def close(self) -> None:
        self._pools.clear()
        for cached in (self._vector, self._indices, self._inverse_masks, self._taps):
            cached.cache_clear()

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        width, count, x = convolution.weight.rows, convolution.weight.columns, self._framework.cast(x, float32=True)
        states = self._states("convolution", layer, convolution.state_size)
        if decodes := self._inputs.get("decodes", _DecodeSlots.of):
            windows = self._xp.concatenate([states.read(decodes, (count - 1, width)), x.reshape(-1, 1, width)], 1)
            states.write(decodes, windows[:, 1:], self._slots_used)
        else:
            tables = self._inputs.get(
                ("taps", count), lambda step, to_device: _StateTables(step, to_device).taps(count)
            )
            inputs = self._xp.concatenate([self._read(states.pool(), tables.sources).reshape(-1, width), x], 0)
            if tables.saves:
                rows, slots = tables.saves
                states.pool().write(slots, inputs[rows].reshape(-1, convolution.state_size))
            windows = inputs[tables.taps]
        result = (windows * self._taps(convolution.weight)).sum(1)
        result = result + self._vector(convolution.bias) if convolution.bias else result
        return self._framework.cast(self._framework.gated(None, result, convolution.activation))

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array:
        xp, tokens, keys_width = self._xp, qkv.shape[0], scan.key_heads * scan.key_size
        qkv, beta, step = (self._framework.cast(x, float32=True) for x in (qkv, beta, step))
        both = qkv[:, : 2 * keys_width].reshape(tokens, 2, scan.key_heads, -1)
        both = self._framework.rms_norm(both, None, scan.epsilon / scan.key_size)  # l2norm, times sqrt(key_size)
        if scan.key_heads < scan.value_heads:
            both = both[:, :, self._indices(tuple(map(scan.key_head, range(scan.value_heads))))]
        query, key = both[:, 0] / scan.key_size, both[:, 1] * scan.key_size**-0.5
        value = qkv[:, 2 * keys_width :].reshape(tokens, scan.value_heads, -1)
        log_decay = self._log_decay(self._vector(scan.decay_rate), step, self._vector(scan.step_bias))
        result = self._scan(layer, query, key, value, log_decay, xp.sigmoid(beta))
        return self._framework.cast(result.reshape(tokens, -1))

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array:
        tokens, inner = xbc.shape[0], scan.heads * scan.head_size
        xbc, step = (self._framework.cast(x, float32=True) for x in (xbc, step))
        x = xbc[:, :inner].reshape(tokens, scan.heads, -1)
        groups = self._indices(tuple(head * scan.groups // scan.heads for head in range(scan.heads)))
        both = xbc[:, inner:].reshape(tokens, 2, scan.groups, -1)[:, :, groups]
        dt = self._xp.clip(self._softplus(step + self._vector(scan.step_bias)), *scan.step_limits)
        result = self._scan(layer, both[:, 1], both[:, 0], dt[..., None] * x, self._vector(scan.decay_rate) * dt, None)
        return self._framework.cast((result + self._vector(scan.skip)[:, None] * x).reshape(tokens, -1))

    def _softplus(self, x: Array) -> Array:
        return self._xp.logaddexp(x, self._xp.zeros_like(x))

    def _states(self, operator: str, layer: int, size: int) -> _States:
        if (operator, layer) not in self._pools:
            self._pools[operator, layer] = _States(self._framework, self._slots, size)
        return self._pools[operator, layer]

    def _read(self, pool: RowPool, sources: "_StateSources") -> Array:
        return self._xp.where(sources.is_stored, pool.rows(self._slots_used)[sources.slots], 0.0)

    def _scan(self, layer: int, query: Array, key: Array, value: Array, log_decay: Array, beta: Array | None) -> Array:
        """Scan arrays of [tokens, heads, size], with factors of [tokens, heads]. For each token and head:

            S = S * exp(log_decay) + outer(key, update)
            out = query @ S

        The update is `value`, or with `beta` that of the delta rule.
        """
        xp, (_, heads, key_size), value_size = self._xp, key.shape, value.shape[2]
        states = self._states("scan", layer, heads * key_size * value_size)
        if decodes := self._inputs.get("decodes", _DecodeSlots.of):
            state, decay = states.read(decodes, (heads, key_size, value_size)), xp.exp(log_decay)[:, :, None, None]
            update = value[:, :, None]
            update = update if beta is None else beta[:, :, None, None] * (update - decay * (key[:, :, None] @ state))
            states.write(decodes, state := self._updated(state, decay, key[..., None], update), self._slots_used)
            return (query[:, :, None] @ state).reshape(value.shape)
        pool = states.pool()
        factors = [x[..., None] for x in (log_decay, beta) if x is not None]
        packed = xp.concatenate([query, key, value, *factors], 2)
        packed = xp.concatenate([packed, xp.zeros_like(packed[:1])], 0)  # a row of zeros leaves a state as it is
        batches, order = self._inputs.get("scans", lambda step, to_device: _StateTables(step, to_device).batches())
        end, results = 2 * key_size + value_size, []
        for batch in batches:
            state = self._read(pool, batch.sources).reshape(-1, heads, key_size, value_size)
            for each in batch.rounds:
                x = packed[each.rows].swapaxes(1, 2)
                parts = x[..., :key_size], x[..., key_size : 2 * key_size], x[..., 2 * key_size : end]
                own_beta = None if beta is None else x[..., end + 1 :]
                state, result = self._advance(state[: x.shape[0]], *parts, x[..., end : end + 1], own_beta)
                results.append(result.swapaxes(1, 2).reshape(-1, heads, value_size))
                if each.saves:
                    spans, slots = each.saves
                    pool.write(slots, state.reshape(state.shape[0], -1)[spans])
        return xp.concatenate(results, 0)[order]

    def _advance(
        self, state: Array, query: Array, key: Array, value: Array, log_decay: Array, beta: Array | None
    ) -> tuple[Array, Array]:
        """Scan one chunk of [spans, heads, tokens, size] by matrix products. Returns the next state and the outputs."""
        xp, tokens, keys = self._xp, key.shape[2], key.swapaxes(2, 3)
        since_start = xp.exp(xp.cumsum(log_decay, 2))
        # [i, j] is the decay from token j to token i. A difference of two running sums would lose its small terms.
        spread = xp.broadcast_to(log_decay, (*key.shape[:3], tokens))
        between = xp.tril(xp.exp(xp.cumsum(xp.tril(spread, -1), 2)))
        if beta is not None:
            # Each token's update depends on the earlier ones', which is a triangular system.
            value = beta * (value - since_start * (key @ state))
            value = self._unit_lower_inverse(beta * between * (key @ keys)) @ value if tokens > 1 else value
        result = since_start * (query @ state) + (between * (query @ keys)) @ value
        return since_start[:, :, -1:] * state + (keys * between[:, :, -1:]) @ value, result

    def _unit_lower_inverse(self, matrix: Array) -> Array:
        """Invert the identity plus the matrix's strictly lower part, by joining diagonal blocks in pairs.

        A power series would take as few products, but its terms grow until they cancel when keys are alike.
        """
        inverse, *corners = self._inverse_masks(matrix.shape[-1])
        for corner in corners:
            inverse = inverse - inverse @ (matrix * corner) @ inverse
        return inverse

    def _load_inverse_masks(self, size: int) -> list[Array]:
        """The identity, and then the lower left quarters of the diagonal blocks of 2, 4, 8 and so on."""
        row, column = np.indices((size, size))
        corners = [(row > column) & ((row ^ column) >> level == 1) for level in range((size - 1).bit_length())]
        return [self._framework.to_device(mask.astype(np.float32), float32=True) for mask in (row == column, *corners)]


@dataclass(frozen=True)
class _StateSources:
    slots: Array  # [spans]
    is_stored: Array  # [spans, 1], false where the state is zeros


@dataclass(frozen=True)
class _ScanRound:
    """The next chunk of each span that has one left."""

    rows: Array  # [spans, tokens], as indices of the step's rows. A short chunk is padded with one past the last.
    saves: tuple[Array, Array] | None  # the spans whose state is saved after it, and their slots


@dataclass(frozen=True)
class _ScanBatch:
    """Spans of a similar length. Those with the most chunks come first, so each round has a prefix of them."""

    sources: _StateSources
    rounds: list[_ScanRound]


@dataclass(frozen=True)
class _TapTables:
    """A convolution's indices. They index all spans' earlier inputs, end to end, followed by the step's rows."""

    sources: _StateSources
    taps: Array  # [tokens, taps]
    saves: tuple[Array, Array] | None  # [saves, taps - 1], and their slots


class _StateTables:
    """Builds the indices that take all of a step's spans through a recurrent layer together."""

    def __init__(self, step: StepTables, to_device: ToDevice) -> None:
        self._firsts, self._counts = step.first_rows, [len(span.tokens) for span in step.spans]
        self._uses: list[StateUse] = [span.state for span in step.spans if span.state]
        self._to_device = to_device

    def taps(self, count: int) -> _TapTables:
        kept, taps, saves, slots = count - 1, [], [], []
        for span, use in enumerate(self._uses):
            own = len(self._uses) * kept + np.arange(self._firsts[span], self._firsts[span + 1])
            inputs = np.concatenate([span * kept + np.arange(kept), own])
            taps.append(inputs[np.add.outer(np.arange(len(own)), np.arange(count))])
            for slot, done in {slot: done for done, slot in use.saves}.items():  # only a slot's last save counts
                saves.append(inputs[done : done + kept])
                slots.append(slot)
        saved = (self._to_device(np.array(saves)), self._to_device(np.array(slots))) if saves else None
        return _TapTables(self._sources(list(range(len(self._uses)))), self._to_device(np.concatenate(taps)), saved)

    def batches(self) -> tuple[list[_ScanBatch], Array]:
        """The scan's batches, and each token's index among the padded rows of all their rounds."""
        alike: dict[tuple[bool, bool], list[int]] = {}
        for span, count in enumerate(self._counts):
            alike.setdefault((count > 1, count > _SHORT_SPAN), []).append(span)
        padded_rows: list[int] = []
        batches = [self._batch(spans, padded_rows) for spans in alike.values()]
        return batches, self._to_device(np.argsort(padded_rows)[: self._firsts[-1]])

    def _batch(self, spans: list[int], padded_rows: list[int]) -> _ScanBatch:
        chunks = {span: self._chunks(span) for span in spans}
        spans, rounds = sorted(spans, key=lambda span: -len(chunks[span])), []
        for index in range(len(chunks[spans[0]])):
            own = [(span, chunks[span][index]) for span in spans if index < len(chunks[span])]
            rows, saves = np.full((len(own), max(len(chunk) for _, chunk in own)), self._firsts[-1]), []
            for place, (span, chunk) in enumerate(own):
                rows[place, : len(chunk)] = self._firsts[span] + np.array(chunk)
                saves += [(place, slot) for done, slot in self._uses[span].saves if done == chunk.stop]
            padded_rows += rows.ravel().tolist()
            places, slots = np.array(saves).reshape(-1, 2).T
            saved = (self._to_device(places), self._to_device(slots)) if saves else None
            rounds.append(_ScanRound(self._to_device(rows), saved))
        return _ScanBatch(self._sources(spans), rounds)

    def _chunks(self, span: int) -> list[range]:
        """A state exists only between chunks, so a chunk ends at each save."""
        cuts = sorted({0, *(done for done, _ in self._uses[span].saves), self._counts[span]})
        return [
            range(at, min(at + _CHUNK, stop)) for start, stop in pairwise(cuts) for at in range(start, stop, _CHUNK)
        ]

    def _sources(self, spans: list[int]) -> _StateSources:
        sources = [self._uses[span].source for span in spans]
        slots, is_stored = np.array([each or 0 for each in sources]), np.array([[each is not None] for each in sources])
        return _StateSources(self._to_device(slots), self._to_device(is_stored))
