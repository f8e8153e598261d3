"""The known fields that change what a right answer is, each with the values at which it changes nothing.

They come from the request types of OpenAI, Anthropic, Ollama, llama-server and vLLM. Clients send one server's fields
to another's routes, so each table holds for every route of its kind. A body that declares one of these fields honours
it. Any other body refuses it by name, unless its value is neutral.

A hint, which only asks for more or less effort or offers something, is not listed, and so is never refused. Nor is a
field that only tunes a listed one, as `mirostat_tau` does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

NeutralValues = Mapping[str, Sequence[Any]]

# On every route that generates text.
GENERATION: NeutralValues = {
    # Samplers
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "n", "n_cmpl", "best_of"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
    **dict.fromkeys(("use_beam_search", "watermarking"), (False,)),
    **dict.fromkeys(("bad_words", "lora"), ([],)),
    "top_n_sigma": (0, -1),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "allowed_token_ids": (),
    # Constraints
    **dict.fromkeys(("guided_json", "guided_regex", "guided_grammar", "guided_choice", "structured_outputs"), ()),
    "structural_tag": (),
    "format": ("",),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "tool_choice": ("auto", "none"),
    # Where the answer ends
    **dict.fromkeys(("min_tokens", "n_indent"), (0,)),
    "repetition_detection": (),
    "shift": (False,),
    # The prompt
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds"), ()),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "vllm_xargs"), ({},)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("suffix", "cache_salt"), ("",)),
    "truncate": (False,),
    "truncation": (False, "disabled"),
    "image_data": ([],),
    # What the reply holds
    **dict.fromkeys(("echo", "include_stop_str_in_output", "post_sampling_probs", "return_tokens"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs"), (0,)),
    **dict.fromkeys(("logprob_token_ids", "response_fields", "preserved_tokens"), ([],)),
    **dict.fromkeys(("prompt_logprobs", "audio", "moderation"), ()),
    "skip_special_tokens": (True,),
    "modalities": (["text"],),
}

# On every route that renders a chat, even if it only counts the tokens.
CHAT_PROMPT: NeutralValues = {
    **dict.fromkeys(("chat_template", "template", "generation_prompt"), ("",)),
    **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
    "add_generation_prompt": (True,),
    "chat_template_kwargs": ({},),
    "truncate_prompt_tokens": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
}

# On every route that generates a chat's reply.
CHAT_REPLY: NeutralValues = {
    **GENERATION,
    **CHAT_PROMPT,
    **dict.fromkeys(("parallel_tool_calls", "parse_tool_calls", "include_reasoning"), (True,)),
    "reasoning_format": ("auto", "deepseek"),
}

# On every route that embeds or reranks.
POOLING: NeutralValues = {
    **dict.fromkeys(("add_special_tokens", "use_activation"), (True,)),
    **dict.fromkeys(("mm_processor_kwargs", "chat_template_kwargs"), ({},)),
    **dict.fromkeys(("truncation_side", "truncation_direction"), ("right", "Right")),
    **dict.fromkeys(("encoding_format", "output_dtype"), ("float",)),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "padding": ("do_not_pad",),
    "lora": ([],),
}
