"""Checks and plans a change to a model that is running: other weights, or another adapter. Nothing here changes it."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from shoal import _host
from shoal._errors import CheckpointError, OutOfMemoryError, RequestError
from shoal._progress import run_in_threads
from shoal.backends.common import memory
from shoal.backends.runtime import reading_weights
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.direct import FileStamp
from shoal.checkpoints.given import GivenTensor, Weights, given_tensors
from shoal.checkpoints.locate import open_checkpoint
from shoal.checkpoints.tensor import DerivedTensor, HeldTensor, Tensor, files_of
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.plan import LoadPlan, build_planned, plan_draft
from shoal.engine.provenance import weights_name
from shoal.models.kv_precision import with_8_bit_kv
from shoal.models.spec import Model

_CHUNK_VALUES = 1 << 20


def stamps_of(plan: LoadPlan) -> dict[Path, FileStamp]:
    stamps = {}
    for path in files_of(plan.checkpoint.tensors.values()):
        with suppress(OSError):  # a cluster's head lacks some
            stamps[path] = FileStamp.of(path)
    return stamps


def check_adapters_fit(plan: LoadPlan, model: Model, stamps: Mapping[Path, FileStamp]) -> None:
    """`model` is the plan's, with another adapter."""
    if not plan.on_cluster and (refusal := plan.runtime.requirements(model).refusal):
        raise CheckpointError(f"{refusal}; use `backend='cpu'`")
    added = set(model.tensors()).difference(plan.model.tensors())
    _check_files(added, stamps)
    _check_memory(sum(each.size for each in added), "this adapter")


def plan_update(
    plan: LoadPlan, loaded: LoadedModel, weights: Weights, stamps: Mapping[Path, FileStamp]
) -> tuple[LoadPlan, str]:
    """The plan for the model with these weights, and their name for its provenance.

    The weights are read, checked and quantised here. They stay in memory in that form, for the next update to keep
    those that it lacks.
    """
    if not plan.checkpoint.takes_quant or plan.on_disk:
        cause = "has weights on the disk" if plan.on_disk else "was loaded from quantised files"
        raise RequestError(f"{plan.name} {cause}, so they can't change in place; make a new Engine with the new ones")
    for name, adapter in loaded.adapters.items():
        adapter.check_unchanged(name)
    checkpoint, folder = _with_weights(plan.checkpoint, weights)
    try:
        options = plan.options.replace(adapters={name: each.path for name, each in loaded.adapters.items()})
        model = build_planned(plan.runtime, checkpoint, options.replace(kv_type="f16"), mtp=plan.mtp_head is not None)
        model = (
            model if plan.model.vision or not model.vision else model.text_only(plan.model.spec.vision_refusal or "")
        )
        if replace(model.spec, vision_refusal=None) != replace(plan.model.spec, vision_refusal=None):
            raise CheckpointError(f"{weights} has another configuration than {plan.name}; make a new Engine for it")
        with reading_weights():
            model, digest = _held(model, plan, stamps)
    finally:
        for tensor in checkpoint.tensors.values():
            if isinstance(tensor, GivenTensor):
                tensor.readers.clear()
    model = model if options.kv_type == "f16" else with_8_bit_kv(model)  # which reads weights of earlier updates too
    mtp_head = replace(plan.mtp_head, model=model.mtp) if plan.mtp_head and model.mtp else None
    model, draft = replace(model, mtp=None, taps=plan.model.taps), plan.draft
    if draft and draft.files and draft.model.draft_head:  # it shares some of the model's tensors
        draft = plan_draft(draft.files, model, plan.runtime, options, on_cluster=False)
    name = (
        weights_name(folder)
        if folder
        else f"update@{xxh3_128(loaded.provenance.weights.encode() + digest).hexdigest()}"
    )
    return replace(plan, options=options, checkpoint=checkpoint, model=model, draft=draft, mtp_head=mtp_head), name


def _with_weights(checkpoint: Checkpoint, weights: Weights) -> tuple[Checkpoint, Checkpoint | None]:
    """The checkpoint with these weights, and their own if they are a folder."""
    if not isinstance(weights, str | os.PathLike):
        return replace(checkpoint, tensors={**checkpoint.tensors, **given_tensors(checkpoint, weights)}), None
    if not (path := Path(weights).expanduser()).is_dir():
        raise CheckpointError(f"{path} is not a folder; give one that save_pretrained wrote")
    if (folder := open_checkpoint(path)).kind != checkpoint.kind or not folder.takes_quant:
        raise CheckpointError(f"{path} has quantised weights; give safetensors of floats, or make a new Engine for it")
    tensors = {name: GivenTensor.of(tensor) for name, tensor in folder.tensors.items()}
    return replace(checkpoint, metadata=folder.metadata, tensors=tensors), folder


def _held(model: Model, plan: LoadPlan, stamps: Mapping[Path, FileStamp]) -> tuple[Model, bytes]:
    """The model with each tensor in memory that depends on given ones, and a digest of those that are new."""
    earlier = (*plan.model.tensors(), *(plan.mtp_head.model.tensors() if plan.mtp_head else ()))
    kept = {_recipe(each.sources[0]): each for each in earlier if isinstance(each, HeldTensor)}
    held = {each: kept.get(_recipe(each)) for each in model.tensors() if any(_given_in(each))}
    _check_files((each for each in model.tensors() if not held.get(each)), stamps)
    new = [tensor for tensor, own in held.items() if not own]
    growth = max(0, model.size - plan.model.size)
    _check_memory(sum(each.size for each in new) + growth, "these weights, beside the old ones")
    room, chunks = memory.allocate(sum(_rounded(each.size) for each in new)), list[tuple[HeldTensor, int, int]]()
    for tensor in new:
        data, room = room[: tensor.size].reshape(tensor.rows, -1), room[_rounded(tensor.size) :]
        held[tensor] = own = HeldTensor(tensor.name, tensor.format, tensor.shape, (tensor,), data)
        step = max(1, _CHUNK_VALUES // tensor.columns)
        chunks += ((own, start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step))
    digests = [b""] * len(chunks)

    def fill(index: int) -> None:
        own, start, stop = chunks[index]
        own.data[start:stop] = rows = own.sources[0].read(start, stop)
        digests[index] = own.name.encode() + xxh3_128_digest(np.ascontiguousarray(rows).data)

    run_in_threads(fill, range(len(chunks)), plan.runtime.threads, "shoal-update")
    return model.map(lambda tensor: held.get(tensor) or tensor), b"".join(digests)


def _rounded(size: int) -> int:
    return -(-size // 64) * 64


def _given_in(tensor: Tensor) -> Iterator[Tensor]:
    if isinstance(tensor, GivenTensor):
        yield tensor
    elif isinstance(tensor, DerivedTensor):
        for source in tensor.sources:
            yield from _given_in(source)


def _recipe(tensor: Tensor) -> Hashable:
    """Equal for tensors that two builds of a model derive in the same way from the same stored ones."""
    if isinstance(tensor, GivenTensor) or not isinstance(tensor, DerivedTensor):
        return tensor
    values = (getattr(tensor, each.name) for each in fields(tensor) if each.name != "sources")
    own = (each.tobytes() if isinstance(each, np.ndarray) else repr(each) for each in values)
    return type(tensor), *own, *map(_recipe, tensor.sources)


def _check_files(tensors: Iterable[Tensor], stamps: Mapping[Path, FileStamp]) -> None:
    """Raise if these tensors would be read from a file of the model that is no longer what was loaded."""
    for path in stamps.keys() & files_of(tensors):
        if not path.exists() or FileStamp.of(path) != stamps[path]:
            raise CheckpointError(f"{path} has changed since it was loaded, and is needed again; make a new Engine")


def _check_memory(size: int, purpose: str) -> None:
    if size > (free := _host.free_memory()):
        raise OutOfMemoryError(
            f"{purpose} would take {_host.format_bytes(size)} more, and {_host.format_bytes(free)} is free; "
            "free some memory, or load the model anew"
        )
