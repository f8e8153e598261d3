import numpy as np
import pytest

import shoal
from tests.support.expected import SMOLLM2, TINY
from tests.support.models import write_folder


@pytest.mark.parametrize("source", ["smol", "smol_gguf"])
def test_unquantised_135m_gives_transformers_greedy_tokens(source, request):
    cases = SMOLLM2["greedy"]
    sampling = shoal.Sampling(max_tokens=32, temperature=0, logprobs=True, prompt_logprobs=True)
    with shoal.Engine(request.getfixturevalue(source), quant="none") as engine:
        results = engine.generate([case["prompt"] for case in cases], sampling)
        penalised = shoal.Sampling(max_tokens=32, temperature=0, repetition_penalty=1.3)
        assert (
            engine.generate(SMOLLM2["penalised"]["prompt_tokens"], penalised)[0].tokens
            == SMOLLM2["penalised"]["tokens"]
        )
    for case, result in zip(cases, results, strict=True):
        assert [each.token for each in result.prompt_logprobs] == case["prompt_tokens"][1:]
        assert result.tokens == case["tokens"]
        actual = [each.logprob for each in (*result.prompt_logprobs, *result.logprobs)]
        np.testing.assert_allclose(actual, case["logprobs"], atol=0.02)


@pytest.mark.parametrize("name", TINY["variants"])
def test_llama_variants_give_transformers_logprobs(name, tmp_path):
    variant = TINY["variants"][name]
    with shoal.Engine(write_folder(tmp_path, **variant["config"]), quant="none") as engine:
        (result,) = engine.generate(TINY["tokens"], shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    np.testing.assert_allclose([each.logprob for each in result.prompt_logprobs], variant["logprobs"], atol=0.005)
    assert (result.tokens, result.finish_reason) == ([], "length")
