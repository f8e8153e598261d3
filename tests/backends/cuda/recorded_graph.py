"""Stands in for a CUDA graph on the CPU.

Like one, it refuses to read a value back or to copy one from the host, changes nothing while it records, and replays
the same operators on the same memory without running any of the Python that called them.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_NEEDS_THE_HOST = {"item", "is_nonzero", "_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.undo = [], []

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


def capture(work):
    recorder, run = _Recorder(), InterpretedFunction.run

    def launch(*arguments, **options):
        recorder.calls.append(partial(run, *arguments, **options))
        with _disable_current_modes():
            recorder.calls[-1]()

    def refuse(*_):
        raise AssertionError("a copy between the host and the device during a capture")

    with (
        patch.object(InterpretedFunction, "run", launch),
        patch.object(torch, "from_numpy", refuse),
        patch.object(torch.Tensor, "cpu", refuse),
        recorder,
    ):
        result = work()
    for array, before in reversed(recorder.undo):
        array.copy_(before)

    def replay():
        for call in recorder.calls:
            call()
        return result

    return replay
