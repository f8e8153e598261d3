"""Routed experts on the CPU's kernels, for layers whose other parts are on a card."""

from collections.abc import Sequence
from functools import partial

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import KernelRunner
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.program import Program
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.cpu.threads import ThreadPool
from shoal.backends.packing.experts import HostExperts, PackedExperts
from shoal.backends.packing.weights import Matrix, PackedWeights
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.jit.compiler import Compiler
from shoal.jit.target import host_targets
from shoal.models.parts import Experts, experts_of
from shoal.models.spec import Model, tensors_in


class _ExpertsRecorder(Recorder):
    """Remembers the last gates and ups, which `PackedWeights` doesn't."""

    def interleaved(self, stacks: Sequence[Sequence[Tensor]]) -> list[Matrix]:
        self.inner = super().interleaved(stacks)
        return self.inner


class CpuExperts:
    def __init__(
        self, model: Model, layers: Sequence[int], capacity: Capacity, threads: int, shared: KernelRunner | None
    ) -> None:
        """`shared` is the threads of a CPU stage that never runs at the same time, if there is one."""
        mixtures = {index: experts for index in layers if (experts := experts_of(model.layers[index].mlp))}
        compiler, self._batch = Compiler(host_targets()[0]), Batch(model, range(0), capacity, threads)
        weights = PackedWeights(tensor for each in mixtures.values() for tensor in tensors_in(each.experts))
        self._ops = _ExpertsRecorder(compiler, Program(), weights, self._batch)
        self.by_layer = {index: self._record(experts) for index, experts in mixtures.items()}
        weights.fill(threads)
        self._threads = shared if isinstance(shared, ThreadPool) else ThreadPool(compiler, threads)

    def close(self) -> None:
        self._threads.close()
        del self._ops, self._batch, self.by_layer

    def _record(self, experts: Experts) -> HostExperts:
        ops, widths = self._ops, (experts.experts[0].up.weight.columns, len(experts.experts))
        x, logits = (ops.buffer(self._batch.all_rows, width) for width in widths)
        result = ops.experts(x, logits, experts, None)
        compute = partial(self._compute, ops.program.end(), x.view(), logits.view(), result.view())
        return HostExperts(
            compute, PackedExperts(ops.inner, ops.stacked([each.down.weight for each in experts.experts]))
        )

    def _compute(
        self, calls: int, own_x: Floats, own_logits: Floats, result: Floats, x: Floats, logits: Floats
    ) -> Floats:
        self._batch.all_rows.set(len(x))
        own_x[: len(x)], own_logits[: len(x)] = x, logits
        self._threads.run(calls)
        return result[: len(x)].copy()
