"""The families of language models. Each module has one family, or a few close relatives."""

from shoal.models.building.builder import Family
from shoal.models.families import (
    deepseek,
    gemma,
    gemma3,
    gemma4,
    glm,
    gpt_oss,
    granite,
    laguna,
    lfm2,
    llama,
    mellum,
    minimax,
    mistral3,
    mistral4,
    muse,
    nemotron,
    qwen,
    qwen3_5,
    qwen4,
)

# By the model_type of config.json.
FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **qwen3_5.FAMILIES,
    **qwen4.FAMILIES,
    **mellum.FAMILIES,
    **gemma.FAMILIES,
    **gemma3.FAMILIES,
    **gemma4.FAMILIES,
    **gpt_oss.FAMILIES,
    **deepseek.FAMILIES,
    **glm.FAMILIES,
    **minimax.FAMILIES,
    **laguna.FAMILIES,
    **muse.FAMILIES,
    **mistral3.FAMILIES,
    **mistral4.FAMILIES,
    **lfm2.FAMILIES,
    **granite.FAMILIES,
    **nemotron.FAMILIES,
}
