from functools import cache

import pytest

from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.support.models import write_folder, write_gguf

MIXED = {"attn_v": "Q6_K", "attn_k": "Q5_0", "ffn_up": "F16", "ffn_down": "Q8_0", "token_embd": "Q5_K"}
# As in a "dynamic" file, where a gate and its up projection may differ.
LOW_BITS = {"attn_q": "IQ2_XXS", "attn_k": "IQ2_S", "attn_v": "Q3_K", "attn_output": "IQ3_S", "ffn_gate": "IQ1_S"}
LOW_BITS |= {"ffn_up": "IQ3_XXS", "ffn_down": "IQ2_XS", "token_embd": "Q2_K", "output": "IQ1_M"}
MIXES = {"mixed": MIXED, "low bits": LOW_BITS}


@pytest.fixture(scope="session")
def model_in(tmp_path_factory):
    """Gives a small llama in a weight format, or in several if that is one of `MIXES`."""
    root = tmp_path_factory.mktemp("formats")
    folder = write_folder(root / "source", hidden_size=256, intermediate_size=512)

    @cache
    def build(format):
        choose = (lambda name: MIXES[format].get(name.split(".")[-2], "Q4_K")) if format in MIXES else format
        return build_model(open_checkpoint(write_gguf(root / f"{format}.gguf", folder, choose)))

    return build
