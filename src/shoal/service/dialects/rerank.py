"""Cohere's and Jina's /v1/rerank, under llama.cpp's spellings too, which also take Text Embeddings Inference's form"""

import uuid
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AliasChoices, Field, PrivateAttr, WithJsonSchema

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import MAX_SEQUENCES, PoolRequest, Purpose, check_purpose, packed
from shoal.engine.results import Result
from shoal.models.spec import DEFAULT_INSTRUCTION, Classify
from shoal.service.call import Call
from shoal.service.dialects.demands import POOLING, NeutralValues
from shoal.service.dialects.fields import FailFastList, SchedulingFields
from shoal.text.retrieval import DecoderPairs, EncoderPairs

_TEXT = {"type": "string"}
Document = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, {"type": "object", "properties": {"text": _TEXT}}]})]


class Rerank(SchedulingFields):
    purpose: ClassVar[Purpose] = "rerank"
    neutral_values: ClassVar[NeutralValues] = {
        **POOLING,
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "max_tokens_per_query": (0,),
        **dict.fromkeys(("raw_scores", "return_embeddings"), (False,)),
    }

    query: str
    documents: FailFastList[Document] | None = None
    texts: FailFastList[str] | None = None  # in place of `documents`, and answered with a bare list
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = Field(False, validation_alias=AliasChoices("return_documents", "return_text"))
    max_tokens_per_doc: int | None = Field(None, ge=1)
    truncation: bool = Field(True, validation_alias=AliasChoices("truncation", "truncate"))
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # of each pair; -1 is all that the model reads
    instruction: str | None = None
    _cut: set[int] = PrivateAttr(default_factory=set)

    @property
    def cut(self) -> set[int]:
        """After `build`, the indices of the documents whose pair was truncated."""
        return self._cut

    def build(self, model: LoadedModel) -> PoolRequest:
        check_purpose(model, "rerank")
        texts, pairs = self._texts(), self._pairs(model)
        second_texts: list[int] = []
        self._cut = set()

        def tokens(index: int, text: str) -> list[int]:
            prompt = pairs.prompt(text, self.max_tokens_per_doc)
            if prompt.overflows and not self.truncation and self.truncate_prompt_tokens is None:
                raise RequestError(
                    f"the query and document {index} pass the {model.ctx_size:,} tokens that this model reads; "
                    "split the document, or allow truncation",
                    "documents",
                    code=ContextError.code,
                )
            if prompt.is_cut:
                self._cut.add(index)
            second_texts.append(prompt.second_text)
            return prompt.tokens

        return PoolRequest(
            packed((tokens(index, text) for index, text in enumerate(texts)), "documents"),
            "rerank",
            second_texts,
        )

    @staticmethod
    def score(result: Result) -> float:
        return float(np.frombuffer(result._embedding or b"", "<f4")[0])

    def response_body(self, name: str, results: list[Result]) -> Any:
        scores = list(map(self.score, results))
        best, texts = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n], self._texts()
        marks: list[dict[str, Any]] = [{"index": i} | ({"truncated": True} if i in self._cut else {}) for i in best]
        if self.documents is None:
            scored = [each | {"score": scores[each["index"]]} for each in marks]
            return [each | {"text": texts[each["index"]]} for each in scored] if self.return_documents else scored
        tokens = sum(result.usage.prompt_tokens for result in results)
        ranked = [each | {"relevance_score": scores[each["index"]]} for each in marks]
        if self.return_documents:
            ranked = [each | {"document": {"text": texts[each["index"]]}} for each in ranked]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": name, "results": ranked, "usage": usage}

    def _texts(self) -> list[str]:
        given = self.texts if self.documents is None else self.documents
        if not given or len(given) > MAX_SEQUENCES:
            raise RequestError(f"documents must be a list of 1 to {MAX_SEQUENCES:,} texts", "documents")
        texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in given]
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise RequestError(f'documents[{index}] must be a text, or an object with "text"', "documents")
        return texts

    def _pairs(self, model: LoadedModel) -> EncoderPairs | DecoderPairs:
        readout = model.card.spec.readout
        template = readout.template if isinstance(readout, Classify) else None
        if self.instruction and "{instruction}" not in (template or ""):
            raise RequestError("this model takes no instruction; leave it out, or put it in the query", "instruction")
        limit = self.truncate_prompt_tokens
        context = model.ctx_size if limit is None or limit < 0 else min(limit, model.ctx_size)
        try:
            if template is None:
                return EncoderPairs(model.vocabulary, self.query, context)
            instruction = self.instruction or DEFAULT_INSTRUCTION
            return DecoderPairs(model.vocabulary, template, self.query, instruction, context)
        except RequestError:
            if context == model.ctx_size:
                raise
        raise RequestError("truncate_prompt_tokens leaves no room for a document; raise it", "truncate_prompt_tokens")


async def rerank(body: Rerank, call: Call) -> Any:
    running = await call.start(await call.load_for(body), body.build)
    return await running.answer(lambda results: body.response_body(running.name, results))
