"""Runs the CUDA path on the CPU: Triton's kernels in its interpreter, and a stand-in for CUDA graphs.

Like a graph, the stand-in refuses to read a value back or to copy one from the host, changes nothing while it records,
and replays the same operators on the same memory without running any of the Python that called them.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.language import block_type, int1
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

_NEEDS_THE_HOST = {"item", "is_nonzero", "_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}


def _skip_redundant_work():
    """The interpreter spends most of its time on work that has no effect."""
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    patch_language, patched = interpreter._patch_lang, {}
    # It repeats all integer arithmetic in 64 bits, for assertions that it drops outside its debug mode.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def patch_once(function):
        """Each call within a kernel patches all of `triton.language` again. Once for each module and launch will do."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
    # Every operation derives the same few types again.
    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)
    block_type.with_element_ty = _cached_by_name(block_type.with_element_ty)
    block_type.to_ir = _cached_by_name(block_type.to_ir)


def _keep_comparisons_boolean():
    """The interpreter gives the result of a comparison its operands' type, which a scalar's broadcast then believes."""
    splat = interpreter.InterpreterBuilder.create_splat

    def create_splat(builder, kind, scalar):
        is_boolean = scalar.data.dtype == bool
        return splat(builder, kind, interpreter.TensorHandle(scalar.data, int1) if is_boolean else scalar)

    interpreter.InterpreterBuilder.create_splat = create_splat


def _cached_by_name(function):
    """Like `functools.cache`, for a function of Triton's types. Not all of those can be hashed."""
    results = {}

    def cached(*kinds):
        if (names := tuple(getattr(kind, "name", kind) for kind in kinds)) not in results:
            results[names] = function(*kinds)
        return results[names]

    return cached


_skip_redundant_work()
_keep_comparisons_boolean()


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing here is compiled, and importing Dynamo takes a second

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.overloadpacket.__name__ not in _NEEDS_THE_HOST, operator
        if operator._schema.is_mutable:
            self.undo.append((arguments[0], arguments[0].clone()))
        call = partial(operator, *arguments, **options or {})
        result = call()
        if operator._schema.is_mutable:
            self.calls.append(call)
        elif "empty" not in str(operator) and not _storages(result) <= _storages(arguments):  # not a view
            self.calls.append(
                lambda: [old.copy_(new) for old, new in zip(*map(tree_leaves, (result, call())), strict=True)]
            )
        return result


def _storages(values):
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}


class StandInRecorder:
    """A `GraphRecorder`."""

    def __init__(self, device=None):
        self._patches = ExitStack()

    def recording(self):
        return nullcontext()

    def begin(self):
        def launch(*arguments, **options):
            recorder.calls.append(partial(run, *arguments, **options))

        def refuse(*_):
            raise AssertionError("a copy between the host and the device during a recording")

        self._recorder = recorder = _Recorder()
        run = InterpretedFunction.run
        self._patches.enter_context(patch.object(InterpretedFunction, "run", launch))
        self._patches.enter_context(patch.object(torch, "from_numpy", refuse))
        self._patches.enter_context(patch.object(torch.Tensor, "cpu", refuse))
        self._patches.enter_context(recorder)

    def end(self):
        self._patches.close()
        calls = self._recorder.calls
        for array, before in reversed(self._recorder.undo):
            array.copy_(before)
        return lambda: [call() for call in calls]


@contextmanager
def summing_as_tensor_cores():
    """A tensor core sums 16 columns at a time, in order, whatever the tile. NumPy's order depends on the shape."""

    def dot(builder, a, b, total, *_):
        result = total.data
        for first in range(0, a.data.shape[1], 16):
            exact = a.data[:, first : first + 16].astype(np.float64) @ b.data[first : first + 16].astype(np.float64)
            result = (result + exact).astype(np.float32)
        return interpreter.TensorHandle(result, total.dtype.scalar)

    with patch.object(interpreter.InterpreterBuilder, "create_dot", dot):
        yield
