"""What a model is and whether it would run here, from its headers, which may still be on the hub."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shoal import _host
from shoal._errors import OutOfMemoryError, ShoalError
from shoal.backends.common.sizing import pages_for
from shoal.backends.runtime import Runtime
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.locate import find_local, open_checkpoint
from shoal.checkpoints.remote import hub
from shoal.checkpoints.remote.hub_client import is_in_cache
from shoal.engine.hosting.fitting import MemoryNeeds, all_free_memory, fit, sparing_the_tower, with_fallback
from shoal.engine.hosting.loading import LoadOptions, build_for, sizing_for
from shoal.models.readouts import Classify, Pool
from shoal.models.spec import ModelSpec
from shoal.text.chat.efforts import can_think
from shoal.text.chat.history.capabilities import capabilities_of
from shoal.text.chat.reply_plan import chat_format
from shoal.text.infill import can_infill
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

_PARALLEL_FILES = 3  # a parsed header with a large vocabulary takes 100 MB


@dataclass(frozen=True)
class Preview:
    spec: ModelSpec
    parameters: int
    formats: list[tuple[str, int]]  # with the bytes of each in the files, the largest first
    abilities: list[str]
    is_downloaded: bool
    runtime: str
    free: int
    least: tuple[int, int]  # (tokens, bytes), as this and the next
    whole: tuple[int, int]  # with one request of the whole context
    context: int | None  # that it would get; None if it doesn't fit

    @property
    def size(self) -> int:
        return sum(size for _, size in self.formats)


def variants(name: str) -> dict[str, Path]:
    """What a name stands for, by the name that loads each: one model, or each GGUF model of a repository."""
    local = find_local(name)
    is_gguf_repository = local and local.suffix == ".gguf" and is_in_cache(local) and ":" not in name
    if local and (not is_gguf_repository or Path(name).expanduser().exists()):
        return {name: local}
    try:
        return hub.resolve_all(name)
    except ShoalError:
        if not local:
            raise
    return {each: path for each, path in hub.cached_models().items() if each.startswith(f"{name}:")}  # with no network


def previews(paths: list[Path], options: LoadOptions) -> Iterator[Preview | ShoalError]:
    """For each of one repository's models, its preview or the reason why it can't run."""
    vocabularies: dict[int, Vocabulary] = {}  # its files mostly share one, which takes seconds to compile

    def preview(path: Path) -> Preview | ShoalError:
        try:
            checkpoint = open_checkpoint(path, partial=True)
            return with_fallback(options, partial(_preview, checkpoint, options, vocabularies))
        except ShoalError as error:
            return error.with_traceback(None)

    yield from map(preview, paths[:1])
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        yield from pool.map(preview, paths[1:])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _preview(
    checkpoint: Checkpoint, options: LoadOptions, vocabularies: dict[int, Vocabulary], runtime: Runtime
) -> Preview:
    model = build_for(runtime, checkpoint, options)
    sizing = sizing_for(model.spec, options)
    try:
        model, capacity = sparing_the_tower(model, lambda each: fit("it", each, sizing, runtime, all_free_memory))
        context = capacity.context
    except OutOfMemoryError:
        context = None
    key = hash(repr([item for item in checkpoint.metadata.items() if item[0].startswith("tokenizer.")]))
    if key not in vocabularies:
        vocabularies[key] = read_vocabulary(checkpoint)
    stored = {each for tensor in model.tensors() for each in tensor.file_tensors()}
    formats: Counter[str] = Counter()
    for tensor in stored:
        formats[tensor.format] += tensor.size
    needs, on_device = MemoryNeeds.of(model, sizing, runtime), runtime.device_memory()
    whole_pages = max(sizing.least_pages, pages_for(sizing.max_context))
    return Preview(
        spec=model.spec,
        parameters=model.parameters,
        formats=formats.most_common(),
        abilities=_abilities(model.spec, vocabularies[key], options.chat_template),
        is_downloaded=all(path.is_file() for path in {tensor.path for tensor in stored}),
        runtime=f"{runtime.name} on {runtime.device}" if runtime.name != "cpu" else "cpu",
        free=_host.free_memory() if on_device is None else on_device,
        least=(sizing.least_tokens, needs.total(sizing.least_pages)),
        whole=(max(sizing.least_tokens, sizing.max_context), needs.total(whole_pages)),
        context=context,
    )


def _abilities(spec: ModelSpec, vocabulary: Vocabulary, template: str | None) -> list[str]:
    """`tools` means that the model's own template has them. Any chat model can be told about tools in its prompt."""
    templates = vocabulary.config.templates
    chat = (template or templates.get("default", "")) * spec.generates
    with_tools = chat and (template or templates.get("tool_use", chat))
    can = {
        "completion": spec.generates,
        "chat": chat,
        "tools": with_tools and capabilities_of(with_tools, reads_pictures=bool(spec.pictures)).tools,
        "reasoning": chat and (can_think(chat) or chat_format(vocabulary, chat).reasoning),
        "pictures": spec.pictures,
        "infill": spec.generates and can_infill(vocabulary),
        "embeddings": isinstance(spec.readout, Pool),
        "reranking": isinstance(spec.readout, Classify),
    }
    return [name for name, has in can.items() if has]
