"""The families of language models. Each module has one family, or a few close relatives."""

from shoal.models.building.builder import Family
from shoal.models.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral3,
    nemotron,
    qwen,
    qwen3_5,
)

# By the model_type of config.json.
FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **qwen.FAMILIES,
    **qwen3_5.FAMILIES,
    **gemma3.FAMILIES,
    **gemma4.FAMILIES,
    **gpt_oss.FAMILIES,
    **deepseek.FAMILIES,
    **mistral3.FAMILIES,
    **lfm2.FAMILIES,
    **granite.FAMILIES,
    **nemotron.FAMILIES,
}
