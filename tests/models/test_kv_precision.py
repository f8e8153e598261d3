from dataclasses import replace

import numpy as np
import pytest

from shoal.models.kv_precision import with_8_bit_kv
from shoal.models.parts import Norm
from tests.backends.cpu import hand_built
from tests.backends.cpu.random_tensors import RandomTensors


@pytest.mark.parametrize("source", ["key bias", "key rows", "key norm", "query rows of a layer that reads its cache"])
def test_a_layer_with_a_few_very_large_channels_keeps_16_bits(tmp_path, source):
    make = RandomTensors(tmp_path)
    model = hand_built.shared_kv(make)
    assert {layer.heads.kv_type for layer in with_8_bit_kv(model).layers} == {"q8_0"}
    index, sizes = 3 if source.startswith("query") else 1, np.where(np.arange(24) == 5, 100, 1).astype(np.float32)
    mixer = model.layers[index].mixer
    if source == "key bias":
        mixer = replace(mixer, key=replace(mixer.key, bias=make.floats(sizes)))
    elif source == "key norm":
        mixer = replace(mixer, heads=replace(mixer.heads, key_norm=Norm(make.floats(sizes), 1e-6)))
    else:
        linear = getattr(mixer, name := source.split()[0])
        weight = make.floats(linear.weight.dense() * np.resize(sizes, linear.weight.rows)[:, None])
        mixer = replace(mixer, **{name: replace(linear, weight=weight)})
    layers = [replace(layer, mixer=mixer) if at == index else layer for at, layer in enumerate(model.layers)]
    chosen = with_8_bit_kv(replace(model, layers=tuple(layers)))
    assert [layer.heads.kv_type for layer in chosen.layers] == ["q8_0", "f16", "q8_0", "f16", "q8_0"]
