"""Which of a repository's GGUF files a tag such as Q4_K_M means. It is llama.cpp's choice, but never a draft."""

import re
from collections.abc import Sequence

from shoal.checkpoints import gguf_file
from shoal.checkpoints.draft_heads import is_head_file

TAG = r"\w[\w.-]{0,199}"

_QUANTISATION = re.compile(r"(?:^|[-._])((?:I?Q|TQ)\d\w*|B?F(?:16|32)|(?:MX|NV)FP4\w*)$", re.IGNORECASE | re.ASCII)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")


def _stem(file: str) -> str:
    return gguf_file.stem(file.rpartition("/")[2])


def _tag(file: str) -> str:
    """The quantisation in a GGUF file's name, or else the name's whole stem."""
    match = _QUANTISATION.search(_stem(file))
    return match[1].upper() if match else _stem(file)


def gguf_models(files: Sequence[str]) -> list[str]:
    """The first file of each GGUF model, in the order that the hub lists them."""
    return sorted({gguf_file.part_names(file)[0] for file in files if gguf_file.is_model(file)})


def gguf_heads(files: Sequence[str]) -> dict[str, str]:
    """The first file of each draft head, by its tag. That is its name's whole stem, so no quantisation picks a head."""
    firsts = sorted({gguf_file.part_names(file)[0] for file in files if is_head_file(file)}, key=len, reverse=True)
    return {_stem(file): file for file in firsts}


def choose_gguf(files: Sequence[str], tag: str | None) -> str | None:
    """The first file of the GGUF model or draft head that `tag` names. With no tag, there is one if any model is."""
    models = gguf_models(files)
    if not tag:
        return next(filter(None, [*(_with_tag(models, each) for each in _DEFAULT_TAGS), *models]), None)
    tag = tag.removesuffix(".gguf")
    named = (file for file in [*gguf_heads(files).values(), *models] if _stem(file).casefold() == tag.casefold())
    return next(named, None) or _with_tag(models, tag)


def _with_tag(models: Sequence[str], tag: str) -> str | None:
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-./]", re.IGNORECASE)
    return next(filter(word.search, models), None) or next((f for f in models if _tag(f) == tag.upper()), None)


def tag_among(files: Sequence[str], file: str) -> str:
    """The shortest tag that picks `file` out of `files`."""
    return _tag(file) if choose_gguf(files, _tag(file)) == file else _stem(file)


def tags_of(files: Sequence[str]) -> dict[str, str]:
    """The first file of each model that a tag can name, by that tag."""
    firsts = gguf_models(files)
    tags = {file: tag_among(firsts, file) for file in firsts}
    return {
        tag: file for file, tag in tags.items() if re.fullmatch(TAG, tag, re.ASCII) and choose_gguf(firsts, tag) == file
    }
