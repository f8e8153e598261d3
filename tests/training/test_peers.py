"""Shoal with lm-eval, PEFT and transformers. `make test` runs these in an environment of their own, which has those."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import shoal
from shoal.lm_eval import ShoalLM
from tests.support.models import SMOL, write_folder
from tests.support.tiny_models.families import write_family

ROOT = Path(__file__).parents[2]
TOKENS = list(range(40, 110))


def example(page, language, containing):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    return next(each for each in blocks if containing in each)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def errors(engine, model, **options):
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(1)[range(len(TOKENS) - 1), TOKENS[1:]]
    return np.abs(engine.score(TOKENS[:1], [TOKENS[1:]], **options)[0].token_logprobs - expected.numpy())


def test_the_manuals_task_runs_and_its_results_say_what_answered(smol, tmp_path):
    words = shlex.split(example("evaluation.md", "sh", "shoal.lm_eval").replace("\\\n", "").splitlines()[1])
    command = [
        sys.executable,
        *(str(smol) if each == SMOL else each.replace(SMOL, str(smol)) for each in words[1:-1]),
        tmp_path,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())
    assert results["results"]["capitals"]["acc,none"] == 0.5  # as the hf back end finds
    assert re.search(r"Tasks.*Metric", done.stdout)
    assert results["config"]["shoal"]["weights"].startswith(f"{SMOL}@")
    assert results["config"]["shoal"]["quantization"] == "BF16"


def test_each_kind_of_request_gives_what_the_hf_back_end_does(smol):
    own, theirs = (
        ShoalLM(str(smol), quant="none", max_length=48),
        HFLM(str(smol), device="cpu", dtype="float32", max_length=48),
    )
    story = "The old lighthouse keeper counted the ships as they passed, and wrote each name in his book. " * 4
    chat = [{"role": "user", "content": "Name a fish."}]
    prefilled = [*chat, {"role": "assistant", "content": "A"}]
    assert own.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert own.apply_chat_template(prefilled, False) == theirs.apply_chat_template(prefilled, False)
    pairs = requests(
        ("Two and two make", " four"),
        ("Two and two make ", "twenty-two"),
        ("", "Hello there"),
        (story, "The old"),
        (own.apply_chat_template(chat), "Salmon"),
    )
    found, expected = (np.array(each.loglikelihood(pairs)) for each in (own, theirs))
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert found.tolist() == [list(own.loglikelihood([each])[0]) for each in pairs]
    assert own.loglikelihood_rolling(requests((story,))) == pytest.approx(
        theirs.loglikelihood_rolling(requests((story,))), abs=0.03
    )
    asked = requests(("One, two, three,", {"until": ["seven"], "max_gen_toks": 12}), (story, {"max_gen_toks": 5}))
    assert own.generate_until(asked) == theirs.generate_until(asked)
    own.engine.close()


def test_the_manuals_loop_raises_its_reward_and_draws_the_same_samples_again(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, runs = example("training.md", "python", "import peft").replace(SMOL, str(smol)), [{}, {}]
    exec(code, runs[0])
    exec(code.replace("range(6)", "range(2)"), runs[1])
    first, again = (each["history"] for each in runs)
    assert first[-1][0] > first[0][0] + 0.3 and again == first[:2]


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm", "model.norm"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=["embedding", "whole", "tying"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_the_embedding_or_with_whole_modules_matches_peft(tmp_path, settings, is_tied):
    base = write_folder(tmp_path / "base", tie_word_embeddings=is_tied)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**settings))
    torch.manual_seed(0)
    for each in model.parameters():
        each.data += 0.05 * torch.randn_like(each) * each.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    with shoal.Engine(base, quant="none", adapters={"a": tmp_path / "adapter"}) as engine:
        assert np.median(errors(engine, model, adapter="a")) < 0.003 < 0.05 < np.median(errors(engine, model))


@pytest.mark.parametrize("family", ["qwen2", "qwen3 moe", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_named_parameters_give_the_bits_of_the_saved_model(tmp_path, family, dtype):
    base = write_family(tmp_path / "base", family)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    for each in model.parameters():
        each.data *= 1 + 0.2 * torch.randn_like(each)
    model.save_pretrained(saved := tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(saved)
    with shoal.Engine(base) as engine, shoal.Engine(saved) as expected:
        for weights in (model.named_parameters(), model.state_dict(), saved):
            engine.update_weights(weights)
            assert engine.score(TOKENS[:1], [TOKENS[1:]]) == expected.score(TOKENS[:1], [TOKENS[1:]])
