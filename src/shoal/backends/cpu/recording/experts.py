"""The operator for routed experts."""

from dataclasses import replace

from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels import experts as expert_kernels
from shoal.backends.cpu.kernels import experts as router
from shoal.backends.cpu.recording.buffers import GRAIN_VALUES, Buffer
from shoal.backends.cpu.recording.matmuls import MatmulRecorder
from shoal.models.experts import Experts


class ExpertRecorder(MatmulRecorder):
    def experts(self, x: Buffer, logits: Buffer, experts: Experts, residual: Buffer | None) -> Buffer:
        logits, residual = self.materialise(logits), residual and self.materialise(residual)
        rule, count = experts.routing, len(experts.experts)
        expert_rows = self._batch.expert_rows(x.rows, count, rule.active)
        routing = self._program.struct(expert_rows.routing)
        vectors = (self._vector([tensor], [count]) for tensor in (rule.selection_bias, rule.expert_scales))
        self._program.call(
            self._kernel(router.route, rule=router.RouterRule.of(rule, count)),
            router.RouteArguments(routing, logits.address, logits.stride, *vectors),
            count=x.rows.rows_address,
        )
        sort = self._kernel(expert_kernels.sort_by_expert, experts=count, active=rule.active)
        self._program.call(sort, expert_rows.routing, count=self._program.struct([1]))
        results = self._mlps(replace(x, rows=expert_rows), experts.experts, None)
        out = self.buffer(x.rows, results.width)
        arguments = expert_kernels.CombineArguments(
            routing, results.address, blocks_in(out.width), out.address, out.stride, *self._operand(residual, out)
        )
        self._program.call(
            self._kernel(expert_kernels.combine, active=rule.active),
            arguments,
            count=out.rows.rows_address,
            tasks_per_count=arguments.blocks,
            grain=GRAIN_VALUES // (BLOCK * rule.active),
        )
        return out
