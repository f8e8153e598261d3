"""What a model is and whether it would run here, from its headers, which may still be on the hub."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shoal._errors import ShoalError
from shoal.catalog.downloads import ModelFiles, heads_beside
from shoal.engine.card_plan import Holding
from shoal.engine.plan import LoadPlan, plan_load
from shoal.models.spec import Classify, ModelSpec, PooledEmbedding
from shoal.options import LoadOptions
from shoal.text.chat.capabilities import can_think, capabilities_of
from shoal.text.chat.reply_plan import chat_format
from shoal.text.infill import can_infill
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import Vocabulary

_PARALLEL_FILES = 3  # a parsed header with a large vocabulary takes 100 MB


@dataclass(frozen=True)
class Preview:
    """A summary of a `LoadPlan`, which doesn't keep the model's headers in memory."""

    spec: ModelSpec
    parameters: int
    formats: list[tuple[str, int]]  # each with its bytes in the files, the largest first
    abilities: list[str]
    is_downloaded: bool
    runtime: str  # the back end and its device
    is_on_device: bool  # on an accelerator
    free: int  # bytes
    least: tuple[int, int]  # (tokens, bytes) at the shortest context that it would run with
    whole: tuple[int, int]  # (tokens, bytes) with one request of the whole context
    context: int | None  # that it would get; None if it doesn't fit
    parts: list[Holding]
    shares_with_cpu: bool  # a card has only part of it
    least_with_disk: int  # bytes, with all that can stay on the disk there
    disk: str | None  # what would stay there, and the speed to expect

    @property
    def size(self) -> int:
        return sum(size for _, size in self.formats)


def previews(paths: list[Path], options: LoadOptions) -> Iterator[Preview | ShoalError]:
    """For each of one repository's models, its preview or the reason why it can't run."""
    vocabularies: dict[int, Vocabulary] = {}  # its files mostly share one, which takes seconds to compile

    def preview(path: Path) -> Preview | ShoalError:
        try:
            return _preview(plan_load("it", ModelFiles(path, is_complete=False), options), vocabularies)
        except ShoalError as error:
            return error.with_traceback(None)

    yield from map(preview, paths[:1])
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        yield from pool.map(preview, paths[1:])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class HeadOffer:
    source: str  # what to give as `draft`
    name: str  # of its kind
    size: int  # bytes of memory


def offered_heads(path: Path, options: LoadOptions) -> list[HeadOffer]:
    """The draft heads beside a model that it would load with here, the smallest first."""
    offers = []
    for source in heads_beside(path) if options.drafts and options.draft is None else ():
        with suppress(ShoalError):
            plan = plan_load("it", ModelFiles(path, is_complete=False), options.replace(draft=source))
            if plan.capacity and plan.draft and plan.draft.model.draft_head:
                offers.append(HeadOffer(source, plan.draft.name, plan.draft.size))
    return sorted(offers, key=lambda offer: offer.size)


def _preview(plan: LoadPlan, vocabularies: dict[int, Vocabulary]) -> Preview:
    model, runtime, least_tokens = plan.model, plan.runtime, plan.sizing.least_tokens
    key = hash(repr([item for item in plan.checkpoint.metadata.items() if item[0].startswith("tokenizer.")]))
    if key not in vocabularies:
        vocabularies[key] = read_vocabulary(plan.checkpoint)
    stored = {each for tensor in model.tensors() for each in tensor.file_tensors()}
    formats: Counter[str] = Counter()
    for tensor in stored:
        formats[tensor.format] += tensor.size
    whole_tokens = max(least_tokens, plan.sizing.max_context)
    is_on_device = not runtime.capabilities.computes_on_own_threads
    return Preview(
        spec=model.spec,
        parameters=model.parameters,
        formats=formats.most_common(),
        abilities=abilities_of(model.spec, vocabularies[key], plan.options.chat_template),
        is_downloaded=all(path.is_file() for path in {tensor.path for tensor in stored}),
        runtime=runtime.place,
        is_on_device=is_on_device,
        free=plan.free,
        least=(least_tokens, plan.least_bytes),
        whole=(whole_tokens, plan.bytes_with(whole_tokens)),
        context=plan.capacity.context if plan.capacity and not plan.has_too_slow_a_disk else None,
        parts=plan.placed_parts(),
        shares_with_cpu=bool(plan.division and plan.division.uses_cpu),
        least_with_disk=plan.least_bytes_with_disk,
        disk=plan.describe_disk(),
    )


def abilities_of(spec: ModelSpec, vocabulary: Vocabulary, template: str | None) -> list[str]:
    """`tools` means that the model's own template has them. Any chat model can be told about tools in its prompt."""
    templates = vocabulary.config.templates
    chat = (template or templates.get("default", "")) if spec.generates else ""
    with_tools = chat and (template or templates.get("tool_use", chat))
    can = {
        "completion": spec.generates,
        "chat": chat,
        "tools": with_tools and capabilities_of(with_tools, reads_pictures=bool(spec.pictures)).tools,
        "reasoning": chat and (can_think(chat) or chat_format(vocabulary, chat).reasoning),
        "pictures": spec.pictures,
        "infill": spec.generates and can_infill(vocabulary),
        "embeddings": isinstance(spec.readout, PooledEmbedding),
        "reranking": isinstance(spec.readout, Classify),
    }
    return [name for name, has in can.items() if has]
