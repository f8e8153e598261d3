"""A stage's recurrent states, and the convolution and the scans that go on from them. All are in float32."""

from functools import cache

import numpy as np

from shoal.backends.common.eager.library import Array, ArrayLibrary, RowPool
from shoal.backends.common.eager.state_tables import StateSources, StateTables, slots_used
from shoal.backends.common.eager.step_inputs import StepInputs
from shoal.backends.contract import CacheLayout
from shoal.models.mixers import DeltaRule, StateSpace
from shoal.models.primitives import Convolution


class Recurrences:
    def __init__(self, library: ArrayLibrary, layout: CacheLayout) -> None:
        self._library, self._xp, self._slots = library, library.xp, layout.state_slots
        self._pools: dict[tuple[str, int], RowPool] = {}  # by operator and layer, as [slots, values]
        self._vector = cache(lambda tensor: library.to_device(tensor.dense().ravel(), float32=True))
        self._indices = cache(lambda values: library.to_device(np.array(values)))
        self._inverse_masks = cache(self._load_inverse_masks)

    def begin(self, inputs: StepInputs) -> None:
        if self._slots:
            self._inputs, self._slots_used = inputs, slots_used(inputs.step)

    def close(self) -> None:
        self._pools.clear()
        for cached in (self._vector, self._indices, self._inverse_masks):
            cached.cache_clear()

    def convolve(self, x: Array, convolution: Convolution, layer: int) -> Array:
        width, count = convolution.weight.rows, convolution.weight.columns
        pool = self._pool("convolution", layer, convolution.state_size)
        tables = self._inputs.get(("taps", count), lambda step, to_device: StateTables(step, to_device).taps(count))
        earlier = self._read(pool, tables.sources).reshape(-1, width)
        inputs = self._xp.concatenate([earlier, self._library.cast(x, float32=True)], 0)
        if tables.saves:
            rows, slots = tables.saves
            pool.write(slots, inputs[rows].reshape(-1, convolution.state_size))
        result = (inputs[tables.taps] * self._vector(convolution.weight).reshape(width, count).T).sum(1)
        result = result + self._vector(convolution.bias) if convolution.bias else result
        result = self._library.activate(result, convolution.activation) if convolution.activation else result
        return self._library.cast(result)

    def delta_rule(self, qkv: Array, beta: Array, step: Array, scan: DeltaRule, layer: int) -> Array:
        xp, tokens, keys_width = self._xp, qkv.shape[0], scan.key_heads * scan.key_size
        qkv, beta, step = (self._library.cast(x, float32=True) for x in (qkv, beta, step))
        both = qkv[:, : 2 * keys_width].reshape(tokens, 2, scan.key_heads, -1)
        both = both * xp.rsqrt((both * both).sum(3)[..., None] + scan.epsilon)
        both = both[:, :, self._indices(tuple(map(scan.key_head, range(scan.value_heads))))]
        query, key = both[:, 0] * scan.key_size**-0.5, both[:, 1]
        value = qkv[:, 2 * keys_width :].reshape(tokens, scan.value_heads, -1)
        log_decay = self._vector(scan.decay_rate) * self._softplus(step + self._vector(scan.step_bias))
        result = self._scan(layer, query, key, value, log_decay, xp.sigmoid(beta))
        return self._library.cast(result.reshape(tokens, -1))

    def state_space(self, xbc: Array, step: Array, scan: StateSpace, layer: int) -> Array:
        tokens, inner = xbc.shape[0], scan.heads * scan.head_size
        xbc, step = (self._library.cast(x, float32=True) for x in (xbc, step))
        x = xbc[:, :inner].reshape(tokens, scan.heads, -1)
        groups = self._indices(tuple(head * scan.groups // scan.heads for head in range(scan.heads)))
        both = xbc[:, inner:].reshape(tokens, 2, scan.groups, -1)[:, :, groups]
        dt = self._xp.clip(self._softplus(step + self._vector(scan.step_bias)), *scan.step_limits)
        result = self._scan(layer, both[:, 1], both[:, 0], dt[..., None] * x, self._vector(scan.decay_rate) * dt, None)
        return self._library.cast((result + self._vector(scan.skip)[:, None] * x).reshape(tokens, -1))

    def _softplus(self, x: Array) -> Array:
        return self._xp.logaddexp(x, self._xp.zeros_like(x))

    def _pool(self, operator: str, layer: int, size: int) -> RowPool:
        if (operator, layer) not in self._pools:
            self._pools[operator, layer] = self._library.new_pool((self._slots, size), float32=True)
        return self._pools[operator, layer]

    def _read(self, pool: RowPool, sources: StateSources) -> Array:
        return self._xp.where(sources.is_stored, pool.rows(self._slots_used)[sources.slots], 0.0)

    def _scan(self, layer: int, query: Array, key: Array, value: Array, log_decay: Array, beta: Array | None) -> Array:
        """On [tokens, heads, size] and [tokens, heads]. For each token and head:

        S = S * exp(log_decay), then S += outer(key, value) or with `beta` the delta rule's update, and out = query @ S
        """
        xp, (_, heads, key_size), value_size = self._xp, key.shape, value.shape[2]
        pool = self._pool("scan", layer, heads * key_size * value_size)
        factors = [x[..., None] for x in (log_decay, beta) if x is not None]
        packed = xp.concatenate([query, key, value, *factors], 2)
        packed = xp.concatenate([packed, xp.zeros_like(packed[:1])], 0)  # a row of zeros leaves a state as it is
        batches, order = self._inputs.get("scans", lambda step, to_device: StateTables(step, to_device).batches())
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
        """A whole chunk as matrix products, on [spans, heads, tokens, size]. Gives the next state and the outputs."""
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
        """Of the matrix's strictly lower part plus the identity, by joining diagonal blocks in pairs.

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
        return [self._library.to_device(mask.astype(np.float32), float32=True) for mask in (row == column, *corners)]
