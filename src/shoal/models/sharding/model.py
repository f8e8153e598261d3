"""Divides a whole model: its layers, its tables of embeddings and its head."""

from dataclasses import fields, replace

from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Linear
from shoal.models.sharding.cutter import Cutter
from shoal.models.sharding.feed_forward import shard_feed_forward
from shoal.models.sharding.mixers import shard_mixer
from shoal.models.shares import Shard, ShardedModel
from shoal.models.spec import Layer, Model


def shard_model(model: Model, shard: Shard) -> ShardedModel:
    """It reads no weights. Any vision tower or MTP head stays whole."""
    cut = Cutter(shard)
    tokens = cut.blocks(model.spec.vocabulary)

    def table(tensor: Tensor) -> Tensor:
        return cut.matrix(tensor, tokens.runs(shard.rank)) if tokens else tensor

    def own_layer(layer: Layer) -> Layer:
        mixer, mlp = layer.mixer and shard_mixer(cut, layer.mixer), layer.mlp and shard_feed_forward(cut, layer.mlp)
        return replace(layer, mixer=mixer, mlp=mlp)

    inputs = model.layer_embeddings
    own = replace(
        model,
        embedding=table(model.embedding) if isinstance(model.embedding, Tensor) else model.embedding,
        layer_embeddings=inputs and replace(inputs, table=table(inputs.table), projection=cut.split(inputs.projection)),
        layers=tuple(map(own_layer, model.layers)),
        head=cut.split(model.head) if isinstance(model.head, Linear) else model.head,
    )
    return ShardedModel(**{each.name: getattr(own, each.name) for each in fields(Model)}, shard=shard, tokens=tokens)
