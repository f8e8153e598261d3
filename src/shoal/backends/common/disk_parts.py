"""The parts of a model that can stay on the disk, and the memory that a step needs to hide their reading."""

from collections.abc import Iterable

from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Experts, Mlp, experts_of
from shoal.models.spec import Layer, Model, tensors_in

MOST_PROMPT_TOKENS = 4096  # in a step
DISK_PARALLEL = 256  # requests in a batch, unless the user says otherwise
LEAST_EXPERTS = 16  # that memory must hold


def mixtures_in(layers: Iterable[Layer]) -> list[Experts]:
    return [experts for layer in layers if (experts := experts_of(layer.mlp))]


def matrices_of(expert: Mlp) -> list[Tensor]:
    """In the order that they are multiplied. An expert's biases are small, and stay in memory."""
    return [linear.weight for linear in (expert.gate, expert.up, expert.down) if linear]


def disk_tables(model: Model, *, has_embedding: bool) -> list[Tensor]:
    """The tables of which a token reads a few rows. An embedding that is the output matrix too is not among them."""
    tables = [model.layer_table] if model.layer_table else []
    tables += [layer.memory.ngrams.table for layer in model.layers if layer.memory]
    if has_embedding and isinstance(model.embedding, Tensor) and model.embedding not in tensors_in(model.head):
        tables.append(model.embedding)
    return tables


def step_bytes_per_token(model: Model) -> int:
    """An estimate of the activations that each token of a step adds: a dozen rows, and its experts' in and out."""
    spec, widest = model.spec, 0
    for layer in model.layers:
        outputs = [tensor.rows for tensor in tensors_in(layer.mixer) if len(tensor.shape) > 1]
        experts = experts_of(layer.mlp)
        routed = experts.routing.active * (6 * spec.width + 2 * experts.experts[0].up.weight.rows) if experts else 0
        widest = max(widest, 10 * sum(outputs) + routed)
    return widest + 32 * spec.row_width + 4 * spec.mlp_width
