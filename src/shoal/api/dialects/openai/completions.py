"""/v1/completions"""

from typing import Any

from pydantic import Field
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import Prompts, split_prompts, tokenise
from shoal.api.dialects.logprobs import LegacyLogprobs
from shoal.api.dialects.openai.envelope import OpenAiFields, respond
from shoal.api.service import ServiceDep, new_router
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import MAX_LOGPROBS
from shoal.engine.requests.prompts import packed
from shoal.engine.requests.request import Request, check_count
from shoal.engine.requests.results import Chunk, PrefillProgress
from shoal.text.infill import Infill

router = new_router()


class Completion(OpenAiFields):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    best_of: int | None = None


@router.post("/v1/completions")
async def complete(body: Completion, service: ServiceDep) -> Response:
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of above n is not supported; ask for n choices with logprobs and pick one", "best_of")
    prompts, scored = split_prompts(body.prompt), body.logprobs is not None
    if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in prompts)):
        raise RequestError("suffix needs a prompt of text, and no echo", "suffix")

    def build(model: LoadedModel) -> Request:
        options = {"logprobs": scored, "top_logprobs": body.logprobs or 0, "prompt_logprobs": scored and body.echo}
        if not body.suffix:
            return body.request(model, tokenise(model, prompts, body.n), max_tokens=16, **options)
        check_count(len(prompts), body.n)
        layout = Infill(model.vocabulary, "suffix")
        tokens = packed((layout.prompt(prompt, body.suffix, model.ctx_size) for prompt in prompts), "prompt", body.n)
        return body.request(model, tokens, max_tokens=16, **options).stopping_at(layout.stop_tokens)

    generation = await service.generate(await service.load(body.model), build)
    vocabulary, started = generation.model.vocabulary, dict[int, LegacyLogprobs]()

    def choices(chunk: Chunk) -> list[dict[str, Any]]:
        if isinstance(chunk, PrefillProgress):
            return []
        text, columns = chunk.text, None
        if chunk.index not in started:
            started[chunk.index] = LegacyLogprobs(vocabulary)
            if body.echo:
                prompt, tokens = prompts[chunk.index // body.n], generation.request.prompts[chunk.index // body.n]
                echoed = prompt if isinstance(prompt, str) else vocabulary.decode(tokens)
                columns = started[chunk.index].columns(chunk.prompt_logprobs, tokens[0]) if scored else None
                text, started[chunk.index].offset = echoed + text, len(echoed)
        if scored:
            generated = started[chunk.index].columns(chunk.logprobs)
            columns = {name: columns[name] + values for name, values in generated.items()} if columns else generated
        choice = {"index": chunk.index, "text": text, "logprobs": columns, "finish_reason": chunk.finish_reason}
        return [choice] if text or columns or chunk.finish_reason else []

    return await respond(service, generation, body, prefix="cmpl-", kind="text_completion", choices=choices)
