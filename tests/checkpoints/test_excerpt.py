import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from shoal.checkpoints.excerpt import excerpts_for
from shoal.checkpoints.locate import open_checkpoint

RANDOM = np.random.default_rng(0)
FLOATS = RANDOM.normal(size=(4, 32, 64)).astype(np.float32)
FP8 = {"a.weight": FLOATS.astype(ml_dtypes.float8_e4m3fn), "a.weight_scale_inv": RANDOM.random((4, 4, 4), np.float32)}
MLX = {"a.weight": RANDOM.integers(0, 1 << 32, (128, 8), np.uint32)}
MLX |= {f"a.{name}": RANDOM.random((128, 2)).astype(np.float16) for name in ("scales", "biases")}
STORED = {
    "floats": ({"a.weight": FLOATS}, {}),
    "fp8": (FP8, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 16]}}),
    "mlx": (MLX, {"quantization": {"bits": 4, "group_size": 32}}),
}
VIEWS = {
    "quantised": lambda tensor: tensor.quantised("Q8_0"),
    "every other row": lambda tensor: tensor.row_slice(1, 64, 2),
    "neighbours swapped": lambda tensor: tensor.take_rows([row ^ 1 for row in range(128)]),
}


def saved(tensor, folder):
    """The tensor, reading from files that hold only its excerpts. Also gives their bytes."""
    copies, excerpts = {}, excerpts_for([tensor])
    for index, excerpt in enumerate(excerpts):
        whole, path = excerpt.tensor.path.read_bytes(), folder / str(index)
        path.write_bytes(b"".join(whole[at : at + size] for at, size in excerpt.extents(0, excerpt.size)))
        copies[excerpt.tensor] = excerpt.saved_at(path)
    return tensor.relocated(copies), sum(excerpt.size for excerpt in excerpts)


def stored(folder, kind):
    tensors, config = STORED[kind]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(folder).tensors["a.weight"], sum(each.nbytes for each in tensors.values())


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", STORED)
def test_some_rows_of_a_derived_tensor_need_only_some_of_its_files(tmp_path, kind, view):
    tensor, size = stored(tmp_path, kind)
    tensor = VIEWS[view](tensor)
    copy, copied = saved(tensor.take_runs([range(3, 10), range(40, 45)]), tmp_path)
    expected = tensor.read_all()[[*range(3, 10), *range(40, 45)]]
    assert np.array_equal(copy.read_all(), expected)
    assert np.array_equal(copy.read(5, 9), expected[5:9])
    assert copied < size / 4


def test_rows_of_a_transposed_stack_need_their_whole_matrices(tmp_path):
    copy, copied = saved(stored(tmp_path, "floats")[0].transposed().row_slice(120, 10), tmp_path)
    assert np.array_equal(copy.dense(), FLOATS.swapaxes(1, 2).reshape(256, 32)[120:130])
    assert copied == FLOATS[1:3].nbytes


@pytest.mark.parametrize(("start", "stop"), [(0, 4), (9, 11), (20, 21)])
def test_rows_outside_an_excerpt_are_an_error_and_never_other_rows(tmp_path, start, stop):
    copy, _ = saved(stored(tmp_path, "floats")[0].row_slice(3, 7), tmp_path)
    with pytest.raises(ValueError, match="not fetched"):
        copy.sources[0].read(start, stop)
