import json
import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from shoal import Engine, Sampling, ShoalError
from shoal._errors import CheckpointError
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.support.models import add_blocks, finish_gguf, write_folder
from tests.support.packing import PACKINGS, packed_model
from tests.support.scoring import load, reference_logprobs
from tests.support.tiny_models.recorded import write_safetensors

E4M3 = ml_dtypes.float8_e4m3fn


def write(folder, tensors, **settings):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def in_chunks(tensor):
    """As another node reads it."""
    tensor = pickle.loads(pickle.dumps(tensor))
    slices = (tensor.row_slice(first, min(7, tensor.rows - first)) for first in range(0, tensor.rows, 7))
    return np.concatenate([each.dense() for each in slices]).reshape(tensor.shape)


def test_every_fp8_code_has_its_value(tmp_path):
    codes = np.arange(256, dtype=np.uint8).reshape(256, 1).view(E4M3)
    tensors = {"a.weight": codes, "a.weight_scale_inv": np.array(0.5, ml_dtypes.bfloat16)}
    (tensor,) = open_checkpoint(write(tmp_path, tensors, quant_method="fp8")).tensors.values()
    for row, (value,) in enumerate(codes.astype(np.float32)):
        if np.isnan(value):
            with pytest.raises(CheckpointError, match="holds NaN"):
                tensor.read(row, row + 1)
        else:
            assert tensor.read(row, row + 1).view(np.float32) == value / 2


@pytest.mark.parametrize("stack", [(), (3,)])
def test_fp8_blocks_need_not_divide_the_matrix(stack, tmp_path):
    random = np.random.default_rng(0)
    codes, scales = random.normal(size=(*stack, 20, 40)).astype(E4M3), random.random((*stack, 3, 3), np.float32)
    folder = write(tmp_path, {"a": codes, "a_scale_inv": scales}, quant_method="fp8", weight_block_size=[8, 16])
    expected = codes.astype(np.float32) * scales.repeat(8, -2).repeat(16, -1)[..., :20, :40]
    np.testing.assert_array_equal(in_chunks(open_checkpoint(folder).tensors["a"]), expected)


def test_mxfp4_is_repacked_with_no_loss(tmp_path):
    random = np.random.default_rng(0)
    pairs, exponents = random.integers(0, 256, (2, 9, 3, 16), np.uint8), random.integers(100, 140, (2, 9, 3), np.uint8)
    folder = write(tmp_path, {"a_blocks": pairs, "a_scales": exponents}, quant_method="mxfp4")
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    expected = np.ldexp(values, exponents[..., None, None].astype(int) - 127).reshape(2, 9, 96)
    np.testing.assert_array_equal(in_chunks(open_checkpoint(folder).tensors["a.weight"]), expected)


@pytest.mark.parametrize(
    ("tensors", "settings"),
    [
        ({"a": np.zeros((8, 8), E4M3)}, {}),
        ({"a": np.zeros((8, 8), E4M3), "a_scale_inv": np.ones((2, 2), np.float32)}, {}),
        ({"a": np.zeros((8, 8), E4M3), "a_scale_inv": np.ones((2, 2), np.float32)}, {"weight_block_size": [2, 4]}),
        ({"a": np.zeros((8, 8), E4M3), "a_scale_inv": np.ones((2, 2), np.uint8)}, {"weight_block_size": [4, 4]}),
        ({"a_blocks": np.zeros((8, 2, 16), np.uint8), "a_scales": np.zeros((8, 1), np.uint8)}, {}),
    ],
)
def test_scales_that_do_not_fit_are_refused(tensors, settings, tmp_path):
    with pytest.raises(ShoalError, match="without the scales that its quantization_config describes"):
        open_checkpoint(write(tmp_path, tensors, quant_method="fp8", **settings))


@pytest.mark.parametrize(("case", "block"), [("ministral3", None), ("deepseek_v3", [32, 32])])
def test_a_model_in_fp8_is_the_model_in_the_floats_that_it_stands_for(case, block, tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    narrow = write_safetensors(tmp_path / "fp8", case, quantization_config=settings)
    wide = write_safetensors(tmp_path / "floats", case)
    floats, stored = load_file(wide / "model.safetensors"), {}
    for name in [name for name in floats if "_proj" in name and ".layers." in name]:
        (rows, columns), (height, width) = floats[name].shape, block or floats[name].shape
        scales = np.random.default_rng(0).uniform(0.01, 0.02, (-(-rows // height), -(-columns // width)))
        spread = scales.repeat(height, 0).repeat(width, 1)[:rows, :columns].astype(np.float32)
        stored[name] = (floats[name] / spread).astype(E4M3)
        stored[f"{name}_scale_inv"] = scales.astype(np.float32).reshape(scales.shape if block else ())
        stored[name.replace(".weight", ".activation_scale")] = np.ones((), np.float32)
        floats[name] = stored[name].astype(np.float32) * spread
    save_file(floats, wide / "model.safetensors")
    save_file(floats | stored, narrow / "model.safetensors")
    np.testing.assert_array_equal(reference_logprobs(load(narrow)), reference_logprobs(load(wide)))
    assert build_model(open_checkpoint(narrow)).layers[0].mlp.up.weight.format == "Q8_0"


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_quantising_leaves_mxfp4_experts_as_they_are(quant, tmp_path):
    layer = build_model(open_checkpoint(write_safetensors(tmp_path, "gpt_oss_mxfp4")), quant).layers[0]
    assert (layer.mixer.query.weight.format, layer.mlp.experts[0].up.weight.format) == (quant.upper(), "MXFP4")


@pytest.mark.parametrize("name", PACKINGS)
def test_a_packed_matrix_has_its_values(name, tmp_path):
    (pack, format), matrix = PACKINGS[name], np.random.default_rng(0).normal(size=(40, 192)).astype(np.float32)
    packed, floats, settings = packed_model({"a_proj.weight": matrix}, pack)
    checkpoint = open_checkpoint(write(tmp_path, packed, **settings))
    (tensor,) = checkpoint.tensors.values()
    assert (tensor.name, tensor.format) == ("a_proj.weight", format) and not checkpoint.metadata
    tolerance = {"Q4_0": 0, "F32": 0, "Q4_1": 0.002, "FP4": 0.002, "Q8_0": 0.02}[format]  # float16 factors, or 8 bits
    np.testing.assert_allclose(in_chunks(tensor), floats["a_proj.weight"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["awq", "gptq", "compressed", "modelopt's nvfp4"])
def test_a_packed_model_is_the_model_in_the_floats_that_it_stands_for(name, tmp_path):
    wide = write_folder(tmp_path / "floats", intermediate_size=128)
    packed, floats, settings = packed_model(load_file(wide / "model.safetensors"), PACKINGS[name][0])
    narrow = write_folder(tmp_path / "packed", intermediate_size=128, quantization_config=settings)
    save_file(floats, wide / "model.safetensors")
    save_file(packed, narrow / "model.safetensors")
    sampling = Sampling(max_tokens=1, prompt_logprobs=True)
    with Engine(narrow) as one, Engine(wide, quant="none") as other:
        ours, theirs = (each.generate("some words to score", sampling)[0].prompt_logprobs[1:] for each in (one, other))
    np.testing.assert_allclose([each.logprob for each in ours], [each.logprob for each in theirs], atol=0.15)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"version": "gemv"}, "version = 'gemv'"),
        ("gptq", {"bits": 3}, "bits = 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("compressed", {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
        ("gptq with zero points", {"sym": True}, "doesn't match its quantization_config"),
        ("gptq in activation order", {"desc_act": False}, "doesn't match its quantization_config"),
    ],
)
def test_a_packing_that_would_be_misread_is_refused(name, change, message, tmp_path):
    matrix = np.random.default_rng(0).normal(size=(8, 128))
    packed, _, settings = packed_model({"a_proj.weight": matrix}, PACKINGS[name][0])
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(write(tmp_path, packed, **settings | change)).tensors["a_proj.weight"].dense()


@pytest.mark.parametrize(("mode", "size"), [("mxfp4", 32), ("nvfp4", 16)])
def test_mlx_lms_small_floats_mix_with_modules_that_name_no_mode(mode, size, tmp_path):
    mx = pytest.importorskip("mlx.core")
    matrix, own = mx.random.normal((3, 8, 64), key=mx.random.key(0)), {"group_size": 64, "bits": 4}
    parts = {"a": mx.quantize(matrix, size, 4, mode), "b": mx.quantize(matrix, **own)}
    names = "weight", "scales", "biases"
    save_file(
        {
            f"{module}.{name}": np.array(each)
            for module in parts
            for name, each in zip(names, parts[module], strict=False)
        },
        tmp_path / "model.safetensors",
    )
    settings = {"group_size": size, "bits": 4, "mode": mode, "b": own}
    (tmp_path / "config.json").write_text(json.dumps({"quantization": settings, "quantization_config": settings}))
    tensors, small = (
        open_checkpoint(tmp_path).tensors,
        mx.dequantize(*parts["a"], None, size, 4, mode, dtype=mx.float32),
    )
    np.testing.assert_array_equal(in_chunks(tensors["a.weight"]), np.array(small))
    np.testing.assert_allclose(in_chunks(tensors["b.weight"]), np.array(mx.dequantize(*parts["b"], **own)), atol=0.005)


def test_ggufs_scales_apply_to_each_expert(tmp_path):
    random, out = np.random.default_rng(0), gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    fp4, fp8 = random.integers(0, 127, (3, 10, 72), np.uint8), random.normal(size=(3, 10, 64)).astype(E4M3)
    fp4[..., 4:36] *= 2
    scales = np.float32([1 / 64, 1 / 8, 2])
    for name, data, format, columns in (("a", fp4, "NVFP4", 128), ("b", fp8, "F8_E4M3", 64)):
        add_blocks(out, f"{name}.weight", data, format, (3, 10, columns))
        out.add_tensor(f"{name}.scale", scales)
        out.add_tensor(f"{name}.input_scale", scales)
    finish_gguf(out)
    a, b = open_checkpoint(tmp_path / "m.gguf").tensors.values()
    expected = gguf.dequantize(fp4, gguf.GGMLQuantizationType.NVFP4) * scales[:, None, None]
    np.testing.assert_array_equal(in_chunks(a), expected)
    np.testing.assert_allclose(in_chunks(b) / scales[:, None, None], fp8.astype(np.float32), atol=0.02)
    assert a.size + b.size < 1.12 * (fp4.size + fp8.size)
