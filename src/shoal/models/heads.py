"""Reads the draft heads that have files of their own: EAGLE-3, Gemma 4's assistant, and an MTP head in a GGUF file.

Each becomes a small `Model` with a `DraftHead`. It shares its target's embedding and LM head where it has none.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from shoal._errors import CheckpointError, RequestError
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.draft_heads import EAGLE3_HEAD, GEMMA4_ASSISTANT, head_name
from shoal.checkpoints.tensor import Tensor
from shoal.models.building.attention import QUERY_NORM, is_windowed, read_attention, read_heads
from shoal.models.building.builder import Family, ModelBuilder, Scope, pre_norm_layer
from shoal.models.building.feed_forward import read_mlp
from shoal.models.building.gguf_config import plain_gguf_config
from shoal.models.building.metadata import CheckpointConfig, TensorLoader, gguf_keys
from shoal.models.families import FAMILIES
from shoal.models.families.gemma4 import build_gemma4
from shoal.models.parts import Heads, Linear, Norm
from shoal.models.spec import Bridge, DraftHead, Layer, Model, ModelSpec, TokenSubset

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYER_DEFAULTS = {"num_hidden_layers": 1, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}


def _misfit(checkpoint: Checkpoint, difference: str) -> RequestError:
    return RequestError(
        f"the {head_name(checkpoint)} in {checkpoint.path} was made for another model: {difference}; "
        "give this model's own head as `draft`",
        "draft",
    )


def _check_sizes(checkpoint: Checkpoint, target: Model, **sizes: int) -> None:
    """`sizes` are fields of the `ModelSpec` that the head was made for."""
    words = {"width": "a width of {:,}", "vocabulary": "a vocabulary of {:,}", "layers": "{:,} layers"}
    for name, size in sizes.items():
        if size != (own := getattr(target.spec, name)):
            raise _misfit(checkpoint, f"it needs {words[name].format(size)}, and the model has {own:,}")


# An MTP head


def read_mtp_file(checkpoint: Checkpoint, family: Family, target: Model, ctx_size: int | None) -> Model:
    """The file's copies of its model's embedding, final norm and LM head are not read."""
    values = {**family.defaults, **family.gguf_config(gguf_keys(checkpoint), TensorLoader(checkpoint))}
    config = CheckpointConfig(checkpoint.path, values)
    builder = ModelBuilder(checkpoint.metadata["general.architecture"], config, TensorLoader(checkpoint), ctx_size)
    layers = config.count("num_hidden_layers")
    _check_sizes(checkpoint, target, width=builder.width, vocabulary=builder.vocabulary, layers=layers)
    if not (head := family.mtp(builder, target)):
        raise CheckpointError(f"{checkpoint.path} has no MTP head that Shoal can read; leave out `draft`", "draft")
    return head


# EAGLE-3


def read_eagle3(checkpoint: Checkpoint, target: Model, ctx_size: int | None) -> Model:
    """Llama's or Qwen3's layers, over a projection of the target's hidden states at a few layers."""
    if target.spec.streams > 1:
        raise _misfit(checkpoint, f"it reads one residual stream, and the model has {target.spec.streams}")
    tensors = TensorLoader(checkpoint)
    config = _eagle3_config(checkpoint, tensors)
    builder = ModelBuilder("eagle3", config, tensors, ctx_size)
    width, vocabulary = builder.width, builder.vocabulary
    _check_sizes(checkpoint, target, width=config.count("target_hidden_size", width), vocabulary=vocabulary)
    taps = _taps(checkpoint, config, target.spec.layers)

    root = Scope(builder, "" if builder.is_gguf else tensors.prefix("fc.weight", ""))
    prefix = root.name(("layers", "blk"))
    scopes = [Scope(builder, f"{prefix}.{index}.", index) for index in range(config.count("num_hidden_layers"))]
    if root.has("midlayer.hidden_norm"):
        scopes[0] = Scope(builder, root.name("midlayer."))
    first, *others = (_eagle3_layer(scope) for scope in scopes)
    final_norm = root.norm(("norm", "output_norm"))
    embedding, lm_head, subset = _eagle3_tables(checkpoint, root, target)
    fused = len(taps) * target.spec.width
    part = DraftHead(
        name=EAGLE3_HEAD,
        state_width=width,
        from_target=Bridge(_taps_norm(root, len(taps), target.spec.width), root.linear("fc", width, fused)),
        from_itself=Bridge(final_norm if config.get("norm_output") else None),
        embedding_norm=first.mixer_norm,
        state_norm=scopes[0].norm(("hidden_norm", "attn_norm_2")),
        normed_residual=bool(config.get("norm_before_residual")),
        target_taps=taps,
        subset=subset,
    )
    tensors.finish("rotary_emb.inv_freq")
    assert first.heads
    sizes = config.count("intermediate_size"), first.heads.count, first.heads.kv_count
    return Model(
        spec=ModelSpec("eagle3", len(scopes), width, *sizes, vocabulary, target.spec.context),
        embedding=embedding,
        draft_head=part,
        layers=(replace(first, mixer_norm=None), *others),
        final_norm=final_norm,
        head=lm_head,
    )


def _eagle3_config(checkpoint: Checkpoint, tensors: TensorLoader) -> CheckpointConfig:
    """The settings of all three layouts, under the keys of speculators' config.json, with its layer's at the top."""
    whole = CheckpointConfig.of(checkpoint)
    if checkpoint.kind == "gguf":
        keys = gguf_keys(checkpoint)
        same = "vocab_size", "target_hidden_size", "norm_before_residual", "norm_before_fc"
        own = {key: keys.get(key) for key in same} | {_TAPS: keys.items("target_layers")}
        return whole.merged(plain_gguf_config(keys, tensors), own)
    whole.require("quantization_config", None)
    nested, layer = whole.section("eagle_config"), whole.section("transformer_layer_config")
    nested.require("use_aux_hidden_state", True)
    nested.require("use_input_layernorm_in_first_layer", True)
    nested.require("use_last_layernorm", True)
    layer.require("model_type", "llama", "qwen3")
    # SpecForge names the layers whose outputs it reads, and the others name those whose inputs they read.
    after: dict[str, Any] = {_TAPS: [each + 1 if type(each) is int else each for each in nested.items(_TAPS)]}
    return whole.merged(_LAYER_DEFAULTS, nested, whole, layer, {} if whole.get(_TAPS) else after)


def _taps(checkpoint: Checkpoint, config: CheckpointConfig, layers: int) -> tuple[int, ...]:
    taps = config.items(_TAPS)
    if not all(type(each) is int and each >= 0 for each in taps) or taps != sorted(set(taps)):
        raise config.invalid(_TAPS, "a rising list of layers")
    if not taps:  # the layers that EAGLE-3's authors chose
        taps = [2, layers // 2, layers - 3]
        if not taps[0] < taps[1] < taps[2]:
            raise _misfit(checkpoint, f"it needs at least 7 layers, and the model has {layers}")
    if taps[-1] > layers:
        raise _misfit(checkpoint, f"it reads the state after {taps[-1]} layers, and the model has {layers}")
    return tuple(taps)


def _eagle3_layer(scope: Scope) -> Layer:
    heads = read_heads(scope, windowed=is_windowed(scope, False), norms=scope.has(QUERY_NORM))
    inputs = scope.builder.width * (1 if scope.index else 2)
    return pre_norm_layer(scope, read_attention(scope, heads, gguf_interleaved=True, inputs=inputs), read_mlp(scope))


def _eagle3_tables(checkpoint: Checkpoint, root: Scope, target: Model) -> tuple[Tensor, Linear, TokenSubset | None]:
    """The embedding, the LM head, and the tokens that the latter scores if those are not all."""
    builder, table, output = root.builder, ("embed_tokens", "token_embd"), ("lm_head", "output")
    top = Scope(builder, "")
    if not (root.has(table) and top.has(output)) and builder.width != target.spec.width:
        raise _misfit(checkpoint, f"it has no embedding or LM head of its own width, {builder.width:,}")
    assert isinstance(target.embedding, Tensor) and isinstance(target.head, Linear)
    embedding = root.weight(table, builder.vocabulary, builder.width) if root.has(table) else target.embedding
    lm_head = top.linear(output, top.outputs(output)) if top.has(output) else target.head
    ids = checkpoint.tensors.get("d2t")
    builder.tensors.skip("d2t", "t2d")
    if lm_head.weight.rows == builder.vocabulary:
        return embedding, lm_head, None
    if not ids or (ids.format, ids.shape) != ("I64", (lm_head.weight.rows,)):
        raise CheckpointError(
            f"{checkpoint.path} has no d2t with an int64 for each token that it scores; download or convert it again"
        )
    return embedding, lm_head, TokenSubset(ids, is_relative=not builder.is_gguf)


def _taps_norm(root: Scope, taps: int, width: int) -> Norm | None:
    """Some heads normalise the target's states before their projection: all together, or each by itself."""
    if root.config.get("norm_before_fc"):
        return root.norm(("input_norm", "enc.output_norm"), taps * width)
    if not root.config.get("fc_norm"):
        return None
    first, *others = (root.norm(f"fc_norm.{index}", width) for index in range(taps))
    weight = first.weight.computed(end_to_end, *(each.weight for each in others), shape=(taps * width,))
    return Norm(weight, first.epsilon, group=width)


def end_to_end(*vectors: Floats) -> Floats:
    return np.concatenate(vectors)


# Gemma 4's assistant


def read_assistant(checkpoint: Checkpoint, target: Model, ctx_size: int | None) -> Model:
    """A few narrow layers of Gemma 4 that have only queries, and attend over the target's keys and values.

    It scores its whole vocabulary, as in llama.cpp, so the centroids that would narrow that down are not read.
    """
    family, whole, tensors = FAMILIES["gemma4_text"], CheckpointConfig.of(checkpoint), TensorLoader(checkpoint)
    if checkpoint.kind == "gguf":
        keys = gguf_keys(checkpoint).without("nextn_predict_layers")  # which counts all of its layers
        config = whole.merged(family.defaults, family.gguf_config(keys, tensors))
        width = keys.count("embedding_length_out")
    else:
        whole.require("quantization_config", None)
        is_tied = {"tie_word_embeddings": "lm_head.weight" not in tensors}
        config = whole.merged(_LAYER_DEFAULTS, family.defaults, whole.section("text_config"), is_tied)
        width = whole.count("backbone_hidden_size", 1536)
    tensors.skip("masked_embedding.", "masked_embd_")
    builder = ModelBuilder("gemma4_assistant", config, tensors, ctx_size)
    _check_sizes(checkpoint, target, width=width, vocabulary=builder.vocabulary)
    model, top = build_gemma4(builder, lambda heads: _borrowing(checkpoint, target, heads)), Scope(builder, "")
    part = DraftHead(
        name=GEMMA4_ASSISTANT,
        state_width=width,
        from_target=Bridge(target.final_norm),
        from_itself=Bridge(model.final_norm, top.linear(("post_projection", "nextn.post_projection"), width)),
        projection=top.linear(("pre_projection", "nextn.pre_projection"), builder.width, 2 * width),
        reads_target_kv=True,
    )
    tensors.finish()
    spec = replace(model.spec, embedding_scale=target.spec.embedding_scale, logit_cap=None)
    return replace(model, spec=spec, embedding=target.embedding, draft_head=part)


def _borrowing(checkpoint: Checkpoint, target: Model, heads: Heads) -> Heads:
    """Point heads at the target's last layer of the same kind that stores KV.

    The token that an assistant reads has no KV yet. So its row attends from the position before, with a window that is
    one shorter, and its span's `coordinates` give RoPE the token's own position.
    """
    stored = [(i, own) for i, layer in enumerate(target.layers) if (own := layer.heads) and own.kv_layer is None]
    index, source = next(((i, own) for i, own in reversed(stored) if bool(own.window) == bool(heads.window)), (0, None))
    kind = f"a window of {heads.window:,}" if heads.window else "full attention"
    shape = heads.kv_count, heads.size, heads.window
    if not (source and source.value_norm) or (source.kv_count, source.size, source.window) != shape:
        needed = f"a layer of Gemma 4 with {kind} and {heads.kv_count} KV heads of size {heads.size}"
        raise _misfit(checkpoint, f"it reads the KV cache of {needed}, and the model has none")
    assert heads.rope
    rope = replace(heads.rope, axes=(0,) * len(heads.rope.frequencies))
    window = heads.window and max(heads.window - 1, 1)
    return replace(heads, kv_layer=index, kv_type=source.kv_type, window=window, rope=rope)
