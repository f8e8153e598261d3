"""Cuts a stage's list of calls at each layer of experts, where Python sees which were chosen and brings them in.

Experts are multiplied a few at a time as they arrive, and those that are in memory meanwhile. Each goes through the
usual kernels, so the results have the bits of a model that is all in memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shoal._progress import run_in_threads
from shoal.backends.common import memory
from shoal.backends.common.disk_parts import disk_tables, matrices_of, mixtures_in
from shoal.backends.contract import OnDisk
from shoal.backends.cpu.batch import Batch, ExpertRows
from shoal.backends.cpu.program import Buffer, Program, RowCount
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.cpu.streaming.reader import Arrival, ExpertReader, StoredExpert
from shoal.backends.cpu.streaming.slots import ExpertSlots
from shoal.backends.packing.formats import blocks_in, held_bytes
from shoal.backends.packing.repacking import ArrivalArguments, repack, repack_arrivals
from shoal.backends.packing.weights import Matrix, PackedWeights
from shoal.checkpoints.blocks import row_bytes
from shoal.checkpoints.direct import READERS
from shoal.checkpoints.tensor import Tensor, files_of
from shoal.jit.compiler import Compiler
from shoal.models.parts import DenseAndExperts, Experts, Linear, Norm, experts_of
from shoal.models.spec import Model

_WAVE = 8  # the most experts that are repacked and multiplied at once, so that they stay in the cache in between
_LEAST_ROOMS, _ROOMS_SHARE = 4, 1 / 16  # for experts that are being read, of the memory that all experts have
_LEAST_PRECISION = 0.5  # reading ahead stops while fewer of the experts that it would read are then chosen
_PRECISION_WEIGHT = 0.02  # of one layer, in the moving average

RunCalls = Callable[[int], None]


def tensors_on_disk(model: Model, layers: range, on_disk: OnDisk) -> set[Tensor]:
    mixtures = mixtures_in(model.layers[layers.start : layers.stop]) if on_disk.expert_share < 1 else []
    tables = set(disk_tables(model, has_embedding=on_disk.has_embedding)).intersection(model.tensors(layers))
    return {*tables, *(matrix for each in mixtures for expert in each.experts for matrix in matrices_of(expert))}


class _Pool:
    """The memory for the experts of the layers that have one shape and format, and the calls that fill it."""

    def __init__(self, ops: Recorder, mixtures: Sequence[Experts], count: int) -> None:
        first, tensors = mixtures[0], matrices_of(mixtures[0].experts[0])
        self.slots = ExpertSlots(len(mixtures), len(first.experts), first.routing.active, count)
        self._pairs = [blocks_in(tensor.rows) for tensor in tensors]
        self.matrices = ops.weights.reserve_apart(count * self._pairs[0], tensors[:-1])
        self.matrices += ops.weights.reserve_apart(count * self._pairs[-1], tensors[-1:])
        self._table = np.zeros((len(tensors) + 2, _WAVE), np.int64)  # each matrix's sources, the slots, the count

    def record_repacking(self, ops: Recorder) -> None:
        *sources, slots, count = map(memory.address, self._table)
        for matrix, pairs, source in zip(self.matrices, self._pairs, sources, strict=True):
            kernel, layout = ops.kernel(repack, format=matrix.format), ops.program.struct(matrix.layout())
            arguments = ArrivalArguments(kernel, layout, pairs, matrix.row_bytes, source, slots)
            ops.program.call(ops.kernel(repack_arrivals), arguments, count=count, tasks_per_count=pairs)

    def admit(self, layer: int, arrivals: Sequence[Arrival], spared: NDArray[np.intp]) -> None:
        """Have the next run of the recorded calls repack these experts, over any but the layer's `spared` ones."""
        for place, arrival in enumerate(arrivals):
            for index, matrix in enumerate(self.matrices):
                arrival.matrices[index] = rows = matrix.padded(arrival.matrices[index])
                self._table[index, place] = memory.address(rows)
        if arrivals:
            self._table[-2, : len(arrivals)] = self.slots.admit(
                layer, [each.expert.number for each in arrivals], spared
            )
        self._table[-1, 0] = len(arrivals)

    def write(self, slot: int, expert: StoredExpert) -> None:
        for matrix, pairs, tensor in zip(self.matrices, self._pairs, expert.matrices, strict=True):
            matrix.write(slot * pairs, tensor.read(0, tensor.rows))
        expert.is_checked = True


@dataclass(eq=False)
class _Layer:
    experts: Experts
    router_norm: Norm | None
    stored: list[StoredExpert]
    pool: _Pool
    number: int  # among its pool's layers

    def missing(self, choices: NDArray[np.float64]) -> list[StoredExpert]:
        """The chosen experts that are not in memory."""
        absent = np.flatnonzero((choices > 0) & (self.pool.slots.slot_of[self.number] < 0))
        return [self.stored[number] for number in absent.tolist()]


@dataclass(frozen=True)
class _Cut:
    """A layer's place in the recorded step."""

    layer: _Layer
    tokens: RowCount
    calls_before: int  # from the cut before, up to this layer's quantised inputs
    chosen: ExpertRows
    predicted: ExpertRows | None  # what the next layer's router chooses for this layer's inputs
    wave: ExpertRows  # the groups that `wave_calls` multiply
    wave_calls: int


@dataclass(frozen=True)
class _Table:
    """The rows of a table that one step looks up."""

    tensor: Tensor
    matrix: Matrix
    wanted: NDArray[np.int32]  # as rows of the tensor
    count: RowCount
    indices: NDArray[np.int32]  # the same, as rows of the matrix


class StreamingRecorder(Recorder):
    """It also runs the part of a step that comes before the last layer's experts have been multiplied."""

    def __init__(
        self,
        compiler: Compiler,
        program: Program,
        weights: PackedWeights,
        batch: Batch,
        model: Model,
        layers: range,
        on_disk: OnDisk,
    ) -> None:
        super().__init__(compiler, program, weights, batch)
        self._on_disk = tensors_on_disk(model, layers, on_disk)
        own = model.layers[layers.start : layers.stop] if on_disk.expert_share < 1 else ()
        self._layers, rooms = self._lay_out(mixtures_in(own), on_disk.expert_share)
        for streamed, layer in zip(self._layers, (each for each in own if experts_of(each.mlp)), strict=True):
            streamed.router_norm = layer.mlp.router_norm if isinstance(layer.mlp, DenseAndExperts) else layer.mlp_norm
        firsts = [each.stored[0].matrices for each in self._layers]
        largest = max((tensor.size for each in firsts for tensor in each), default=0)
        self.reader = ExpertReader(files_of(self._on_disk), rooms, max(map(len, firsts), default=1), largest)
        self._cuts, self._tables, self._slotted = list[_Cut](), list[_Table](), dict[Tensor, Matrix]()
        self._own_rows = cache(lambda use, *shape: ExpertRows(*shape))  # layers of the same shape share them
        self._precision: dict[int, float] = {}  # of the predictions, by the bit length of a step's tokens
        self.chosen_experts = self.missed_experts = 0  # each counts once in a step

    def _lay_out(self, mixtures: Sequence[Experts], share: float) -> tuple[list[_Layer], int]:
        """Divide the experts' memory among the pools' slots and the reader's rooms, whose number it returns."""
        kinds: dict[object, list[Experts]] = {}
        for each in mixtures:
            shapes = tuple((tensor.format, tensor.shape) for tensor in matrices_of(each.experts[0]))
            kinds.setdefault((shapes, len(each.experts), each.routing.active), []).append(each)
        sizes = [sum(map(held_bytes, matrices_of(each.experts[0]))) for each in mixtures]
        total = sum(size * len(each.experts) for size, each in zip(sizes, mixtures, strict=True))
        most = max((len(each.experts) for each in mixtures), default=1)
        rooms = min(max(int(share * total * _ROOMS_SHARE / max(sizes, default=1)), _LEAST_ROOMS), most)
        share -= rooms * max(sizes, default=0) / max(total, 1)
        layers = {}
        for kind in kinds.values():
            experts = len(kind) * len(kind[0].experts)
            pool = _Pool(self, kind, min(max(math.floor(share * experts), 2), experts))
            for number, each in enumerate(kind):
                stored = [StoredExpert(index, matrices_of(expert)) for index, expert in enumerate(each.experts)]
                layers[id(each)] = _Layer(each, None, stored, pool, number)
        return [layers[id(each)] for each in mixtures], rooms

    # Recording

    def stacked(self, tensors: Sequence[Tensor]) -> Matrix:
        return self._slotted.get(tensors[0]) or super().stacked(tensors)

    def interleaved(self, stacks: Sequence[Sequence[Tensor]]) -> list[Matrix]:
        if stacks[0][0] in self._slotted:
            return [self._slotted[stack[0]] for stack in stacks]
        return super().interleaved(stacks)

    def table_rows(self, table: Tensor, indices: NDArray[np.int32], scale: float, out: Buffer) -> Buffer:
        if table in self._on_disk:
            (self._slotted[table],) = self.weights.reserve_apart(blocks_in(out.rows.capacity), [table])
            self._tables.append(_Table(table, self._slotted[table], indices, out.rows, np.zeros_like(indices)))
            indices = self._tables[-1].indices
        return super().table_rows(table, indices, scale, out)

    def routed_mlps(self, x: Buffer, expert_rows: ExpertRows, experts: Experts) -> Buffer:
        if not self._layers:
            return super().routed_mlps(x, expert_rows, experts)
        layer, *later = self._layers[len(self._cuts) :]
        slots = layer.pool.slots.table_address(layer.number)
        for tensor, matrix in zip(layer.stored[0].matrices, layer.pool.matrices, strict=True):
            self._slotted[tensor] = replace(matrix, slots=slots)
        inputs = self.mlp_inputs(replace(x, rows=expert_rows), experts.experts[0])
        predicted = self._record_prediction(x, later[0]) if later else None
        calls_before = self.program.end()
        wave = self._own_rows("wave", x.rows, len(experts.experts), experts.routing.active)
        layer.pool.record_repacking(self)
        results = self.multiply_mlps(inputs, wave, experts.experts, None)
        self._cuts.append(_Cut(layer, x.rows, calls_before, expert_rows, predicted, wave, self.program.end()))
        return results

    def _record_prediction(self, x: Buffer, following: _Layer) -> ExpertRows | None:
        """A layer changes the hidden state little, so the next router mostly chooses the same for its inputs."""
        experts, norm = following.experts, following.router_norm
        if experts.latent or x.width != experts.router.weight.columns:
            return None
        x = self.norm(replace(x, norm=None), norm) if x.norm and norm else x
        predicted = self._own_rows("predicted", x.rows, len(experts.experts), experts.routing.active)
        self.route(self.linear(x, Linear(experts.router.weight, experts.router.bias), None), experts, predicted)
        return predicted

    def fill(self) -> None:
        """Read the experts that the slots start with."""
        held = (
            (layer.pool, slot, layer.stored[number])
            for layer in self._layers
            for number, slot in enumerate(layer.pool.slots.slot_of[layer.number].tolist())
            if slot >= 0
        )
        run_in_threads(lambda each: each[0].write(*each[1:]), held, READERS, "shoal-repack")

    # Running

    def run(self, run_calls: RunCalls) -> None:
        """Run the loaded step up to the end of its last layer of experts."""
        try:
            for table in self._tables:
                self._load_table(table)
            ahead: list[StoredExpert] = []
            for index, cut in enumerate(self._cuts):
                run_calls(cut.calls_before)
                ahead = self._run_layer(cut, self._cuts[index + 1 : index + 2], ahead, run_calls)
            self.reader.verify()
        except BaseException:
            self.reader.settle()
            for layer in self._layers:  # what was read can't be trusted
                layer.pool.slots.clear()
            self.reader.verify()  # a changed file is the better explanation
            raise

    def _load_table(self, table: _Table) -> None:
        count, tensor = table.count.rows, table.tensor
        tokens, table.indices[:count] = np.unique(table.wanted[:count], return_inverse=True)
        rows = np.empty((len(tokens), row_bytes(tensor.format, tensor.columns)), np.uint8)
        self.reader.read_rows(tensor, tokens, rows)
        table.matrix.write(0, rows)

    def _run_layer(
        self, cut: _Cut, following: Iterable[_Cut], foreseen: list[StoredExpert], run_calls: RunCalls
    ) -> list[StoredExpert]:
        """`foreseen` are the missing experts that were predicted for this layer. Returns those for the next."""
        layer, pool, tokens = cut.layer, cut.layer.pool, cut.tokens.rows
        choices, size = _choices(cut.chosen, layer), tokens.bit_length()
        missing, ahead = layer.missing(choices), list[StoredExpert]()
        for each in following:
            if cut.predicted and each.tokens.rows == tokens:  # the last layer skips most of a prompt
                ahead = each.layer.missing(_choices(cut.predicted, each.layer))
        precision = self._precision.get(size, 1.0)
        self.reader.want(missing + ahead if precision >= _LEAST_PRECISION else missing)
        pending = set(missing)
        if foreseen:
            right = len(pending.intersection(foreseen)) / len(foreseen)
            self._precision[size] = precision + _PRECISION_WEIGHT * (right - precision)
        if tokens:
            pool.slots.observe(layer.number, choices, tokens)
        self.chosen_experts += int(np.count_nonzero(choices))
        self.missed_experts += len(missing)

        self._multiply(cut, pending, np.flatnonzero((choices > 0) & (pool.slots.slot_of[layer.number] >= 0)), run_calls)
        return ahead

    def _multiply(self, cut: _Cut, pending: set[StoredExpert], held: NDArray[np.intp], run_calls: RunCalls) -> None:
        """Arrivals go first, since each frees a room for the disk to fill. The `held` experts fill up the waves."""
        layer, pool, groups = cut.layer, cut.layer.pool, cut.chosen.groups
        experts = groups[:, 2].astype(np.intp)
        while pending or len(held):
            most = min(_WAVE, pool.slots.count - len(held), len(pending))
            arrivals = self.reader.take(pending, most, wait=not len(held))
            try:
                pool.admit(layer.number, arrivals, held)
                pending.difference_update(each.expert for each in arrivals)
                count, in_wave = _WAVE - len(arrivals) if pending else len(held), np.zeros(len(layer.stored), np.bool_)
                in_wave[[*held[:count].tolist(), *(each.expert.number for each in arrivals)]] = True
                cut.wave.groups, held = groups.compress(in_wave.take(experts), 0), held[count:]
                run_calls(cut.wave_calls)
            finally:
                self.reader.release(arrivals)


def _choices(rows: ExpertRows, layer: _Layer) -> NDArray[np.float64]:
    """How many tokens chose each of a layer's experts."""
    groups = rows.groups
    return np.bincount(groups[:, 2], groups[:, 1], len(layer.stored)).astype(np.float64, copy=False)
