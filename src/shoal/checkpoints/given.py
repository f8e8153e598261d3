"""Weights that a program hands over as arrays, under transformers' names, in place of a checkpoint's own."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np

from shoal._errors import CheckpointError, RequestError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import DerivedTensor, Tensor

Weights = Iterable[tuple[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]

_FORMATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# What torch.compile and DistributedDataParallel add to names, and where wrappers keep the language model.
_WRAPPING = re.compile(r"^((_orig_mod|module|model|language_model|text_model|backbone)\.)+")
# transformers stacks a layer's experts, which files have one by one, under these names.
_EXPERT_NAMES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
    "up_proj": (("up_proj",),),
}


@dataclass(frozen=True, eq=False)
class GivenTensor(DerivedTensor):
    """It is read only during one update, since its owner goes on to change it or to delete it."""

    readers: list[Callable[[int, int], Bytes]]  # one, until it is released

    def read(self, start: int, stop: int) -> Bytes:
        if not self.readers:
            raise RequestError(
                f"{self.name} is from an earlier update, and is needed again to go with these weights; give it too"
            )
        return self.readers[0](start, stop)

    @staticmethod
    def of(tensor: Tensor) -> "GivenTensor":
        return GivenTensor(tensor.name, tensor.format, tensor.shape, (), [tensor.read])


def given_tensors(checkpoint: Checkpoint, pairs: Any) -> dict[str, Tensor]:
    """The tensors by their names in the checkpoint. Raises at a name or a shape that it doesn't have."""
    stored = {_plain(name): name for name in checkpoint.tensors}
    # A generator may fill one buffer again and again, but the parameters of a module stay as they are.
    is_settled, tensors = isinstance(pairs, Mapping | Sequence), dict[str, Tensor]()
    if not isinstance(pairs, Iterable):
        raise RequestError("weights must be pairs of a name and an array, as named_parameters() gives, or a folder")
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise RequestError("each of weights must be a pair of a name and an array, as named_parameters() gives")
        name, value = pair
        copies = not (is_settled or type(value).__name__ == "Parameter")
        for own, part in _parts(name, _as_array(name, value, copies=copies), stored):
            if (shape := tuple(part.shape)) != (wanted := checkpoint.tensors[own].shape):
                raise CheckpointError(f"{name} has the shape {shape}, and the model's is {wanted}; check the model")
            earlier, tensors[own] = tensors.get(own), _tensor(own, part)
            if earlier and not np.array_equal(earlier.read(0, earlier.rows), tensors[own].read(0, earlier.rows)):
                raise CheckpointError(f"{name} and another both mean {own}, and they differ; give one of them")
    if not tensors:
        raise RequestError("weights is empty; a generator such as named_parameters() can be read only once")
    return tensors


def _plain(name: str) -> str:
    return _WRAPPING.sub("", name).replace(".block_sparse_moe.", ".mlp.")


def _parts(name: str, value: Any, stored: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    plain = _plain(name)
    if plain == "lm_head.weight" and plain not in stored:  # it is tied
        plain = "embed_tokens.weight"
    if plain in stored:
        yield stored[plain], value
        return
    stem, _, role = plain.rpartition(".")
    for names in _EXPERT_NAMES.get(role, ()) if len(value.shape) == 3 else ():
        first, last, beyond = (f"{stem}.{each}.{names[0]}.weight" for each in (0, len(value) - 1, len(value)))
        if first in stored and last in stored and beyond not in stored and not value.shape[1] % len(names):
            rows = value.shape[1] // len(names)
            for expert in range(len(value)):
                for at, own in enumerate(names):
                    yield stored[f"{stem}.{expert}.{own}.weight"], value[expert, at * rows : (at + 1) * rows]
            return
    near = get_close_matches(plain, stored, 1)
    advice = f"the nearest is {stored[near[0]]}" if near else "use the names of its safetensors files"
    if re.search(r"lora_|\.base_layer\.|^base_model\.", name):
        advice = "save a PEFT adapter and give it to add_adapter, or merge it first"
    raise CheckpointError(f"the model has no tensor named {name!r:.160}; {advice}")


def _as_array(name: str, value: Any, *, copies: bool) -> Any:
    """A PyTorch tensor, wherever it is, or a NumPy array."""
    is_torch = hasattr(value, "detach")
    value = value.detach() if is_torch else np.asarray(value)
    if (kind := _type_name(value)) not in (*_FORMATS, "float64"):
        raise RequestError(f"{name} holds {kind}; give float32, float16 or bfloat16")
    if kind == "float64":
        return value.float() if is_torch else value.astype(np.float32)
    return value if not copies else value.to("cpu", copy=True) if is_torch else value.copy()


def _type_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def _tensor(name: str, value: Any) -> Tensor:
    format, shape = _FORMATS[_type_name(value)], tuple(value.shape)
    matrix = value.reshape(-1, shape[-1])

    def read(start: int, stop: int) -> Bytes:
        part = matrix[start:stop]
        if not isinstance(part, np.ndarray):
            part = part.cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
        rows = np.ascontiguousarray(part).view(np.uint8)
        if blocks.holds_nan(rows, format):
            raise CheckpointError(f"{name} holds NaN, so the training may have diverged; the old weights stay")
        return rows

    return GivenTensor(name, format, shape, (), [read])
