import json

import numpy as np
import pytest

import shoal
from tests.support.expected import FAMILIES, FAMILIES_IN_LLAMA_CPP
from tests.support.tiny_models import families
from tests.support.tiny_models.families import TOKENS, write_family, write_family_gguf


def logprobs(path, name, **options):
    with shoal.Engine(path, ctx_size=families.context_of(name), **options) as engine:
        (result,) = engine.generate(TOKENS, shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    return np.array([each.logprob for each in result.prompt_logprobs])


@pytest.mark.parametrize("name", families.FAMILIES)
def test_safetensors_give_transformers_logprobs(name, tmp_path):
    np.testing.assert_allclose(logprobs(write_family(tmp_path, name), name, quant="none"), FAMILIES[name], atol=0.01)


@pytest.mark.parametrize("name", families.IN_GGUF)
def test_gguf_gives_llama_cpps_logprobs(name, tmp_path):
    actual = logprobs(write_family_gguf(tmp_path / "model.gguf", write_family(tmp_path, name)), name)
    np.testing.assert_allclose(actual, FAMILIES[name], atol=0.01)
    np.testing.assert_allclose(actual, FAMILIES_IN_LLAMA_CPP[name], atol=0.03)


def test_gemma_3_with_a_tower_runs_as_its_text_model(tmp_path):
    folder = write_family(tmp_path, "gemma 3")
    tensors = {
        f"language_model.{key}": value for key, value in families.load_file(folder / "model.safetensors").items()
    }
    config = {"model_type": "gemma3", "text_config": json.loads((folder / "config.json").read_text())}
    families.save(folder, tensors | {"vision_tower.vision_model.post_layernorm.bias": np.ones(4)}, config=config)
    np.testing.assert_allclose(logprobs(folder, "gemma 3", quant="none"), FAMILIES["gemma 3"], atol=0.01)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gemma 3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic', which Shoal can't run; it supports"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen2", {"model_type": "qwen2_moe"}, "it supports llama, mistral, mixtral, .*qwen2, qwen3"),
    ],
)
def test_an_option_that_would_change_the_mathematics_is_refused_by_name(name, change, named, tmp_path):
    with pytest.raises(shoal.ShoalError, match=named):
        shoal.Engine(write_family(tmp_path, name, **change))


def test_a_chat_template_can_be_overridden(tiny):
    with shoal.Engine(tiny, chat_template="{{ messages[0].content | upper }}!") as engine:
        result = engine.chat([{"role": "user", "content": "ab"}], shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    assert bytes(each.token for each in result.prompt_logprobs) == b"B!"
    with pytest.raises(shoal.ShoalError, match="`chat_template` is not valid Jinja"):
        shoal.Engine(tiny, chat_template="{% if")
