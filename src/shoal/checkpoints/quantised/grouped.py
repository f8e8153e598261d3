"""Integers with a scale and a zero point for each group of columns: AWQ, GPTQ, and compressed-tensors' packed format.

A weight is scale x (code - zero point). Each format packs the codes into int32, the first in the lowest bits.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.quantised.scaled import config_groups, in_gguf_order, scales_error
from shoal.checkpoints.tensor import DerivedTensor, Tensor

_Layout = Literal["awq", "gptq", "gptq_v2", "pack-quantized"]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight rows lies in a word

# Threads read the same transposed codes for neighbouring rows, and share them while any has them.
_being_read, _reading = WeakValueDictionary[Tensor, Bytes](), threading.Lock()


@dataclass(frozen=True, eq=False)
class _GroupedTensor(DerivedTensor):
    """Four bits keep their codes, as Q4_0 or Q4_1. Eight, and groups that don't lie in order, become Q8_0."""

    layout: _Layout
    bits: int
    parts: tuple[str, ...]  # names the `sources`: codes, scales, and perhaps zeros and groups

    def read(self, start: int, stop: int) -> Bytes:
        stored = {
            name: self._shared(source) if last - first == source.rows else source.read(first, last)
            for name, (source, first, last) in zip(self.parts, self.source_rows(start, stop), strict=True)
        }
        rows, scales = stop - start, blocks.dequantise(stored["scales"], self.sources[1].format)
        if self.layout == "pack-quantized":
            packed, zeros = stored["codes"], np.full(scales.shape, 1 << self.bits - 1)
            if "zeros" in stored:  # these are packed along the rows
                zeros = self._unpacked(stored["zeros"].view(np.uint32).T).T[start:stop]
        else:
            scales, zeros = scales[:, start:stop].T, self._unpacked(stored["zeros"])[:, start:stop].T.astype(np.int64)
            zeros = zeros + 1 & (1 << self.bits) - 1 if self.layout == "gptq" else zeros
            packed = self._transposed(stored["codes"].view(np.uint32), start, stop)
        in_order = np.arange(self.columns) // (self.columns // scales.shape[1])
        groups = stored["groups"].view(np.int32).ravel() if "groups" in stored else in_order
        if self.format == "Q8_0" and 0 <= groups.min() <= groups.max() < scales.shape[1]:
            codes = packed if self.bits == 8 else np.dstack([packed & 15, packed >> 4]).reshape(rows, -1)
            values = (codes - zeros.astype(np.float32)[:, groups]) * scales[:, groups]
            return blocks.quantise(np.ascontiguousarray(values).view(np.uint8), "F32", "Q8_0")
        if not np.array_equal(groups, in_order) or (self.format == "Q4_0" and (zeros != 8).any()):
            raise CheckpointError(f"{self.name} doesn't match its quantization_config; use a GGUF file of the model")
        factors = np.dstack([scales] if self.format == "Q4_0" else [scales, -scales * zeros]).astype(np.float16)
        factors = factors.repeat(self.columns // 32 // scales.shape[1], axis=1).view(np.uint8)
        return np.dstack([factors, in_gguf_order(packed).reshape(rows, -1, 16)]).reshape(rows, -1)

    def source_rows(self, start: int, stop: int) -> list[tuple[Tensor, int, int]]:
        by_row = 2 if self.layout == "pack-quantized" else 0
        return [(each, start, stop) if at < by_row else (each, 0, each.rows) for at, each in enumerate(self.sources)]

    def _shared(self, source: Tensor) -> Bytes:
        with _reading:
            if (data := _being_read.get(source)) is None:
                data = _being_read[source] = source.read(0, source.rows)
            return data

    def _unpacked(self, words: Any) -> Bytes:
        """The codes along the last axis."""
        codes = np.ascontiguousarray(words).view(np.uint8)
        if self.bits == 4:
            codes = np.dstack([codes & 15, codes >> 4]).reshape(len(codes), -1, 8)
            codes = codes[..., _AWQ_ORDER] if self.layout == "awq" else codes
        return codes.reshape(len(codes), -1)

    def _transposed(self, words: Any, start: int, stop: int) -> Bytes:
        """Some rows' codes as bytes, from words of [columns, rows]. AWQ packs them along the rows, and GPTQ doesn't."""
        if self.layout != "awq":
            return np.ascontiguousarray(words[:, start:stop].T).view(np.uint8)
        own = np.ascontiguousarray(words[:, start // 8 : -(-stop // 8)].T)[:, None]
        codes = (own >> 4 * np.array(_AWQ_ORDER, np.uint32)[:, None]).astype(np.uint8).reshape(-1, self.columns)
        codes = codes[start % 8 :][: stop - start]
        return np.asarray(codes[:, ::2] & 15 | codes[:, 1::2] << 4, np.uint8)


def with_groups_joined(checkpoint: Checkpoint) -> Checkpoint:
    """Join each packed weight with its scales and zero points. Any other checkpoint is returned unchanged."""
    settings, metadata = checkpoint.metadata.get("quantization_config"), dict(checkpoint.metadata)
    if not isinstance(settings, dict) or settings.get("quant_method") not in ("awq", "gptq", "compressed-tensors"):
        return checkpoint
    tensors, layout = dict(checkpoint.tensors), _layout(checkpoint, settings)
    if layout == "pack-quantized":  # `with_scales_applied` goes on with this method's other formats
        names = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"
    else:
        names = "qweight", "scales", "qzeros", "g_idx"
        del metadata["quantization_config"]
    for name, codes in checkpoint.tensors.items():
        module, _, ending = name.rpartition(".")
        if ending == names[0] and codes.format == "I32":
            found = zip(("codes", "scales", "zeros", "groups"), names, strict=True)
            parts = {part: each for part, own in found if (each := tensors.pop(f"{module}.{own}", None))}
            tensors.pop(f"{module}.weight_shape", None)
            if not (joined := _joined(f"{module}.weight", parts, layout, settings)):
                raise scales_error(checkpoint, name)
            tensors[joined.name] = joined
    return replace(checkpoint, metadata=metadata, tensors=tensors)


def _layout(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> _Layout:
    def require(key: str, value: Any, *supported: Any) -> Any:
        if value not in supported:
            raise CheckpointError(
                f"{checkpoint.path} has quantization_config.{key} = {value!r:.60}, which Shoal can't read; "
                "use a GGUF file of the model, or its original weights"
            )
        return value

    for key in ("transform_config", "rotation", "adapter"):  # each changes a layer's inputs or outputs
        require(key, settings.get(key) or None, None)
    if settings["quant_method"] == "compressed-tensors":
        for weights in filter(None, (each.get("weights") for each in config_groups(settings))):
            require("num_bits", weights.get("num_bits"), 4, 8)
        return "pack-quantized"
    if settings["quant_method"] == "awq":
        require("bits", settings.get("bits", 4), 4)
        require("version", str(settings.get("version", "gemm")).lower(), "gemm")
        return "awq"
    require("bits", settings.get("bits"), 4, 8)
    layout: _Layout = require("checkpoint_format", settings.get("checkpoint_format") or "gptq", "gptq", "gptq_v2")
    return layout


def _joined(name: str, parts: dict[str, Tensor], layout: _Layout, settings: Mapping[str, Any]) -> Tensor | None:
    """None if the parts don't fit each other. Modules may differ in their bits, so shapes decide where they can."""
    codes, scales, zeros, groups = map(parts.get, ("codes", "scales", "zeros", "groups"))
    if not (codes and scales and scales.format in blocks.FLOAT_FORMATS):
        return None
    if not all(len(each.shape) == 2 and all(each.shape) for each in filter(None, (codes, scales, zeros))):
        return None
    if layout == "pack-quantized":
        (rows, count), schemes = scales.shape, [each.get("weights") or {} for each in config_groups(settings)]
        packings = {(each.get("num_bits"), each.get("group_size")) for each in schemes if each.get("type") != "float"}
        fitting = {
            bits for bits, size in packings if bits and (count == 1 or size == 32 * codes.columns // bits // count)
        }
        bits = fitting.pop() if len(fitting) == 1 else 1
        columns, is_symmetric, is_ordered = 32 * codes.columns // bits, not zeros, not groups
        fits = codes.rows == rows and (not zeros or zeros.shape == (-(-rows * bits // 32), count))
    else:
        count, rows = scales.shape
        bits = 32 * zeros.columns // rows if zeros else 1
        columns = codes.rows if layout == "awq" else 32 * codes.rows // max(bits, 1)
        # `dynamic` gives some modules settings of their own.
        is_symmetric = layout != "awq" and bool(settings.get("sym")) and not settings.get("dynamic")
        is_ordered = not settings.get("desc_act") or bool(settings.get("static_groups")) or count == 1
        fits = bool(zeros and zeros.rows == count) and codes.columns == (rows // 8 if layout == "awq" else rows)
    if not fits or bits not in (4, 8) or columns % 32 or columns % count or (groups and groups.shape != (columns,)):
        return None
    if any(each.format != "I32" for each in (zeros, groups) if each):
        return None
    keeps_codes = bits == 4 and is_ordered and columns // count % 32 == 0
    format = "Q8_0" if not keeps_codes else "Q4_0" if is_symmetric else "Q4_1"
    return _GroupedTensor(name, format, (rows, columns), tuple(parts.values()), layout, bits, tuple(parts))
