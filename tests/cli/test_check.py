"""`shoal check` on real weights, as they are and with a loader's likeliest faults put in."""

import json
import os
import re

import pytest
from typer.testing import CliRunner

from shoal.checkpoints.locate import locate
from shoal.cli import build_app
from shoal.models.building import attention
from tests.support.models import MINILM, SMOL, SMOLVLM

MODELS = os.environ.get("SHOAL_CHECKED", SMOL).split()  # larger ones may be named


def verdicts(model):
    """By the trial, and any error that the command ends with."""
    done = CliRunner().invoke(build_app(["check"]), ["check", str(model)])
    return dict(re.findall(r"(?m)^(\w[\w ]*?)  +(ok|FAILED|skipped) ", done.stdout)), done.exception


def changed_copy(model, folder, file, change):
    for each in locate(model).iterdir():
        (folder / each.name).symlink_to(each)
    settings = json.loads((folder / file).read_text(encoding="utf-8"))
    change(settings)
    (folder / file).unlink()
    (folder / file).write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("model", "trials"),
    [
        (SMOL, {"Passage", "Start token", "Chat", "Distant fact", "Same bits"}),
        (MINILM, {"Meaning", "Same bits"}),
        pytest.param(SMOLVLM, {"Picture"}, marks=pytest.mark.slow),
    ],
)
def test_a_real_model_passes_each_trial_that_suits_it(model, trials):
    found, error = verdicts(model)
    assert set(found.values()) == {"ok"} and trials <= set(found) and error is None


@pytest.mark.parametrize("model", MODELS)
def test_the_default_base_of_rope_in_place_of_the_models_own_fails(model, tmp_path):
    def change(config):
        own = config.get("text_config", config)
        own.update(rope_theta=10000, rope_parameters=None)

    found, error = verdicts(changed_copy(model, tmp_path, "config.json", change))
    assert found["Distant fact"] == "FAILED" and "distant fact" in str(error)


@pytest.mark.parametrize("model", MODELS)
def test_a_bos_with_the_wrong_id_fails(model, tmp_path):
    def change(tokenizer):
        bos = {"SpecialToken": {"id": "the", "type_id": 0}}
        text, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        special = {"the": {"id": "the", "ids": [tokenizer["model"]["vocab"]["the"]], "tokens": ["the"]}}
        frame = {"single": [bos, text], "pair": [bos, text, second], "special_tokens": special}
        tokenizer["post_processor"] = frame | {"type": "TemplateProcessing"}

    found, error = verdicts(changed_copy(model, tmp_path, "tokenizer.json", change))
    assert found.get("Start token") == "FAILED", error


def test_a_chat_that_starts_with_bos_twice_fails(tmp_path):
    def change(config):
        config["chat_template"] = "{{ bos_token }}" + config["chat_template"]

    assert verdicts(changed_copy(SMOL, tmp_path, "tokenizer_config.json", change))[0]["Start token"] == "FAILED"


@pytest.mark.parametrize("model", MODELS)
def test_queries_rows_in_the_other_order_fail(model, monkeypatch):
    read = attention._projections

    def permuted(layer, names, sizes, inputs):
        (query, *others), size = (
            read(layer, names, sizes, inputs),
            sizes[0] // layer.config.count("num_attention_heads"),
        )
        return [attention.to_neox_order(query, size, size), *others]

    monkeypatch.setattr(attention, "_projections", permuted)
    found, _ = verdicts(model)
    assert found["Passage"] == found["Chat"] == "FAILED" and found["Same bits"] == "ok"
