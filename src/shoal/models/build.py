"""Builds a `Model` from a checkpoint: picks its family, attaches any vision tower, and quantises it."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from shoal._errors import CheckpointError
from shoal._literals import Quant
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.draft_heads import EAGLE3_HEAD, GEMMA4_ASSISTANT, head_name
from shoal.checkpoints.gguf_file import open_gguf
from shoal.checkpoints.remote.hub_client import is_in_cache
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.builder import Family, ModelBuilder
from shoal.models.building.metadata import CheckpointConfig, TensorLoader, gguf_keys
from shoal.models.encoders import ENCODERS, GGUF_ENCODERS, build_encoder
from shoal.models.families import FAMILIES
from shoal.models.heads import read_assistant, read_eagle3, read_mtp_file
from shoal.models.modern_bert import GGUF_MODERN_BERT, MODERN_BERT, build_modern_bert
from shoal.models.parts import GatedDelta, Linear, Mamba2, Mlp, ShortConv, experts_of
from shoal.models.retrieval import GGUF_EMBEDDING_GEMMA, build_decoder
from shoal.models.spec import DenseHead, Layer, Model, PictureSpec, Sample, tensors_in
from shoal.models.vision import FIXED_VISION_TOWERS, GRID_VISION_TOWERS, PROJECTORS
from shoal.models.vision.reading import Mmproj

log = logging.getLogger(__name__)


_IN_GGUF = {each: name for name, family in FAMILIES.items() for each in (family.gguf, *family.gguf_aliases) if each}
# The model_type of each multimodal checkpoint, and the family of its text model if its text_config names none.
_WRAPPERS = {wrapper: name for name, family in FAMILIES.items() for wrapper in family.wrappers}
# Llama's defaults. A family's own override them.
_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


def build_model(
    checkpoint: Checkpoint, quant: Quant | None = None, ctx_size: int | None = None, *, mtp: bool = False
) -> Model:
    """Build a model, checking the checkpoint against its family. No weights are read.

    A language model's float safetensors are quantised to Q8_0 unless `quant` says otherwise. An embedder or a reranker
    keeps its weights as they are stored. `ctx_size` raises such a model's length, and picks the RoPE frequencies of a
    model that has others for long contexts. With `mtp`, the model comes with any multi-token prediction head that can
    be read.
    """
    if name := head_name(checkpoint):
        raise CheckpointError(
            f"{checkpoint.path} is a draft head ({name}), which can't run alone; "
            "load the model that it was made for, and give the head as `draft`"
        )
    try:
        model = _read(checkpoint, ctx_size, vision=True, mtp=mtp)
    except CheckpointError as error:
        if not _can_drop_vision(checkpoint):
            raise
        model = _read(checkpoint, ctx_size, vision=False, mtp=mtp).text_only(f"its vision tower is left out: {error}")
    if not isinstance(model.spec.readout, Sample):
        return model
    if not checkpoint.takes_quant and quant not in (None, "none"):
        kind = "a GGUF file" if checkpoint.kind == "gguf" else "quantised already"
        raise CheckpointError(
            f"`quant` applies to safetensors of floats, and {checkpoint.path} is {kind}; leave it out", "quant"
        )
    quant = quant or "q8_0"
    return _quantised(model, quant) if checkpoint.takes_quant and quant != "none" else model


def build_head(checkpoint: Checkpoint, target: Model, quant: Quant | None = None, ctx_size: int | None = None) -> Model:
    """Build a draft head that has files of its own, and check that it fits `target`, whose tensors it may share."""
    name = head_name(checkpoint)
    target = replace(target.text_only("it only drafts"), head=_without_adapters(target.head))
    if name == EAGLE3_HEAD:
        head = read_eagle3(checkpoint, target, ctx_size)
    elif name == GEMMA4_ASSISTANT:
        head = read_assistant(checkpoint, target, ctx_size)
    else:
        family = _supported(checkpoint, checkpoint.metadata.get("general.architecture"), list(_IN_GGUF))
        head = read_mtp_file(checkpoint, FAMILIES[_IN_GGUF[family]], target, ctx_size)
    if quant == "none" or not checkpoint.takes_quant:
        return head
    return _quantised(head, quant or "q8_0", set(target.tensors()))


def _without_adapters(head: Linear | Mlp | DenseHead | None) -> Linear:
    assert isinstance(head, Linear)
    return replace(head, updates=())


def _can_drop_vision(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has a vision tower, and a text model that is of use without it."""
    kind = checkpoint.metadata.get("model_type")
    if not isinstance(kind, str) or kind not in (*FIXED_VISION_TOWERS, *GRID_VISION_TOWERS):
        return False
    return bool(FAMILIES[_WRAPPERS[kind]].unused)


def _read(checkpoint: Checkpoint, ctx_size: int | None, *, vision: bool, mtp: bool) -> Model:
    tensors = TensorLoader(checkpoint)
    if checkpoint.kind == "gguf":
        key, names = "general.architecture", [*_IN_GGUF, GGUF_EMBEDDING_GEMMA, *GGUF_ENCODERS, GGUF_MODERN_BERT]
    else:
        key, names = "model_type", [*FAMILIES, *_WRAPPERS, *ENCODERS, MODERN_BERT]

    def language_model(own: Checkpoint) -> Model:
        if own.kind == "gguf":
            return _from_gguf(own, tensors, ctx_size, mtp=mtp)
        return _from_safetensors(own, tensors, ctx_size, vision=vision, mtp=mtp)

    kind = _supported(checkpoint, checkpoint.metadata.get(key), names)
    if kind in (*ENCODERS, *GGUF_ENCODERS):
        model = build_encoder(checkpoint, kind, tensors, ctx_size)
    elif kind in (MODERN_BERT, GGUF_MODERN_BERT):
        model = build_modern_bert(checkpoint, tensors, ctx_size)
    else:
        model = build_decoder(checkpoint, kind, tensors, language_model, ctx_size)
    tensors.finish("rotary_emb.inv_freq", "lm_head.weight")
    return model


def _supported(checkpoint: Checkpoint, name: object, names: list[str]) -> str:
    if not isinstance(name, str) or name not in names:
        raise CheckpointError(
            f"{checkpoint.path} has the architecture {name!r:.80}, which Shoal can't run; "
            f"it supports {', '.join(names)}"
        )
    return name


def _from_gguf(checkpoint: Checkpoint, tensors: TensorLoader, ctx_size: int | None, *, mtp: bool) -> Model:
    name = checkpoint.metadata["general.architecture"]
    CheckpointConfig.of(checkpoint).require("prism.hadamard.version", None)  # weights in a Hadamard basis
    family, keys = FAMILIES[_IN_GGUF[name]], gguf_keys(checkpoint)
    config = CheckpointConfig(checkpoint.path, {**family.defaults, **family.gguf_config(keys, tensors)})
    return _with_mmproj(_build(name, family, config, tensors, ctx_size, mtp=mtp), checkpoint)


def _with_mmproj(model: Model, checkpoint: Checkpoint) -> Model:
    """Attach the vision tower of the first mmproj file that fits. They may all be other models', so none has to."""
    refusals = []
    if checkpoint.has_ollama_vision_tower:
        refusals.append(
            "its vision tower has Ollama's own layout; for pictures, use a Hugging Face GGUF file with its mmproj"
        )
    for path in checkpoint.mmproj_files:
        try:
            file = Mmproj.of(open_gguf(path, partial=is_in_cache(path)), checkpoint, model.spec)
            if not isinstance(kind := file.projector_type, str) or kind not in PROJECTORS:
                raise CheckpointError(f"its projector is {kind!r:.40}, and Shoal runs {', '.join(PROJECTORS)}")
            tower, pictures = PROJECTORS[kind](file)
            file.tensors.finish()
            return _with_vision_tower(model, tower, pictures, path)
        except (CheckpointError, OSError) as error:
            refusals.append(f"{path.name} can't be used: {error}")
    return model.text_only(refusals[0]) if refusals else model


def _with_vision_tower(model: Model, tower: Model, pictures: PictureSpec, path: Path) -> Model:
    if pictures.token >= model.spec.vocabulary or pictures.max_run < 1:
        raise CheckpointError(f"{path} has picture settings that don't fit its model; download it again")
    is_bidirectional = any(layer.heads and layer.heads.bidirectional_pictures for layer in model.layers)
    unsplit = pictures.max_run if is_bidirectional else 0
    if (deep := len(tower.side_heads)) and (deep >= model.spec.layers or model.spec.streams > 1):
        raise CheckpointError(f"{path} has deepstack_visual_indexes that don't fit its model; download it again")
    spec = replace(model.spec, pictures=pictures, unsplit_tokens=unsplit, deep_layers=deep)
    return replace(model, spec=spec, vision=tower)


def _from_safetensors(
    checkpoint: Checkpoint, tensors: TensorLoader, ctx_size: int | None, *, vision: bool, mtp: bool
) -> Model:
    kind = checkpoint.metadata["model_type"]
    whole = own = CheckpointConfig.of(checkpoint)
    name = kind
    if kind in _WRAPPERS:
        whole.require("quantization_config", None)
        own = whole.section("text_config") if whole.get("text_config") else whole.without("model_type")
        name = _supported(checkpoint, own.get("model_type", _WRAPPERS[kind]), list(FAMILIES))
    config = whole.merged(_DEFAULTS | dict(FAMILIES[name].defaults), own)
    config = config.merged(config, FAMILIES[name].usual_keys(config))
    if kind in _WRAPPERS:  # either level may say that the head is tied, so the tensors decide
        config = whole.merged(config, {"tie_word_embeddings": tensors.prefix("lm_head.weight", "?") == "?"})
    if not vision:
        tensors.skip(*FAMILIES[name].unused)
    model = _build(kind, FAMILIES[name], config, tensors, ctx_size, mtp=mtp)
    if vision and kind in GRID_VISION_TOWERS:
        tower, pictures = GRID_VISION_TOWERS[kind].from_folder(checkpoint, model.spec)
    elif vision and kind in FIXED_VISION_TOWERS:
        tower, pictures = FIXED_VISION_TOWERS[kind](checkpoint.path, whole, tensors, model.spec)
    else:
        return model
    return _with_vision_tower(model, tower, pictures, checkpoint.path)


def _build(
    name: str, family: Family, config: CheckpointConfig, tensors: TensorLoader, ctx_size: int | None, *, mtp: bool
) -> Model:
    config.require("quantization_config", None)
    if name not in FIXED_VISION_TOWERS:  # those are read from this loader, and their names may match `unused`
        tensors.skip(*family.unused)
    builder = ModelBuilder(name, config, tensors, ctx_size)
    model = family.build(builder)
    config.require("final_logit_softcapping", model.spec.logit_cap)
    if mtp:
        builder.tensors = tensors.restarted()
        try:
            return replace(model, mtp=family.mtp(builder, model))
        except CheckpointError as error:
            log.warning("the MTP head is left out, since %s", error)
    return model


def _sensitive_parts(layer: Layer) -> tuple[object, ...]:
    """The small parts that quantisation would hurt: routers, convolutions, and the gates of a recurrence."""
    mixer = layer.mixer
    parts: list[object] = [layer.memory.convolution] if layer.memory else []
    if experts := experts_of(layer.mlp):
        parts += [experts.router, experts.shared_gate]
    if isinstance(mixer, ShortConv | GatedDelta | Mamba2):
        parts.append(mixer.convolution)
    if isinstance(mixer, GatedDelta | Mamba2):
        parts.append(mixer.step)
    if isinstance(mixer, GatedDelta):
        parts.append(mixer.beta)
    return tuple(parts)


def _quantised(model: Model, quant: Quant, shared: Collection[Tensor] = ()) -> Model:
    """`shared` tensors are another model's too, and stay as they are."""
    layers = model.layers + (model.mtp.layers if model.mtp else ())
    kept = {*shared, *tensors_in(tuple(map(_sensitive_parts, layers)))}
    for part in filter(None, (model, model.vision)):
        kept |= set(tensors_in((part.positions, part.embedding if isinstance(part.embedding, Linear) else None)))
        kept |= set(tensors_in(part.patch_positions))
    # Four bits in the LM head or in a vision tower cost far more accuracy than they do anywhere else.
    wide = set(tensors_in((model.head, model.vision)))

    def quantise(tensor: Tensor) -> Tensor:
        if len(tensor.shape) < 2 or tensor.columns % 32 or tensor in kept or tensor.format == "MXFP4":
            return tensor
        return tensor.quantised("Q4_0" if quant == "q4_0" and tensor not in wide else "Q8_0")

    return model.map(quantise)
