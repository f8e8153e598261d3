"""What only the OpenVINO back end has to get right."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shoal.backends.contract import ImageRows
from shoal.models.parts import Experts, TopKRouting
from tests.backends.support import CAPACITY, assert_close, load, logits, needs, open_stage, reference, row_errors, span

pytestmark = needs("openvino")

GPT_OSS = {"bias": True, "clamp": 0.7, "activation": "quick_gelu"}


@pytest.mark.parametrize(
    ("format", "options"),
    [("Q4_0", {}), ("Q4_1", {}), ("Q8_0", GPT_OSS), ("F16", {}), ("Q4_0", {"activation": "gelu_tanh"})],
)
def test_experts_match_and_only_the_chosen_ones_are_computed(tiny, make, format, options):
    model = load(tiny)
    routing = TopKRouting(
        active=2, scoring="sigmoid", selection_bias=make.vector(8), groups=4, active_groups=2, scale=2
    )
    mlps = tuple(make.mlp(format, 64, 96, **options) for _ in range(8))
    layer = replace(model.layers[0], mlp=Experts(router=make.linear("F32", 8, 64), routing=routing, experts=mlps))
    model = replace(model, layers=(layer, model.layers[1]))
    with open_stage("openvino", model) as stage:
        assert (
            np.quantile(row_errors(logits(stage, [span(0, 40)]), logits(reference(model), [span(0, 40)])), 0.9) < 0.04
        )
        compiled = stage._layers_request(paged=True).model.get_runtime_model()
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in compiled.get_ops()]
    assert "GatherMatmul" in kinds and not {"Tile", "Convert"} & set(kinds)  # which would decompress all the weights


@pytest.mark.parametrize("is_read", [True, False])
def test_a_step_that_leaves_float16s_range_is_run_again_in_float32_on_the_same_kv(tiny, caplog, is_read):
    """The CPU computes in float32 all along, but the guard sees the same values as it would on a GPU."""
    from shoal.backends.openvino.graph_cache import Device
    from shoal.backends.openvino.stage import PagedStage

    model, huge = load(tiny), [ImageRows(1, np.linspace(-1e5, 1e5, 64, dtype=np.float32)[None])]
    second = replace(span(9, 12), images=huge, **{} if is_read else {"readout": None})
    expected = reference(model)
    with closing(PagedStage(model, range(2), replace(CAPACITY, window_limit=0), Device("CPU", 1, True))) as stage:
        assert_close(logits(stage, [span(0, 9)]), logits(expected, [span(0, 9)]))
        assert not caplog.text
        assert stage.forward([second], None).shape == expected.forward([second], None).shape
        assert "goes on in float32" in caplog.text
        assert_close(logits(stage, [span(12, 20)]), logits(expected, [span(12, 20)]))
        assert replace(stage._device, name="GPU").settings["INFERENCE_PRECISION_HINT"] == "f32"
