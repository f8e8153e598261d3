"""/v1/decisions"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import Body, FailFastList
from shoal.api.dialects.openai.responses.items import InputContentPart, InputItem, as_content, as_messages
from shoal.api.service import ServiceDep, new_router
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.decisions import decision_request, probabilities
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Result
from shoal.text.chat.questions import Question

router = new_router()

MAX_QUESTIONS = 400


def _json_as_text(part: Any) -> Any:
    if not isinstance(part, dict) or part.get("type") != "input_json":
        return part
    if not isinstance(part.get("data"), dict | list):
        raise RequestError("an input_json part needs data, an object or an array of objects", "data")
    return {"type": "input_text", "text": json.dumps(part["data"], ensure_ascii=False)}


Part = Annotated[InputContentPart, BeforeValidator(_json_as_text)]


class Item(InputItem):
    type: Literal["message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"] = (
        "message"
    )
    content: str | FailFastList[Part] = ""


class Option(Body):
    value: str | bool
    description: str = ""


class Level(Body):
    label: str
    description: str = ""


class DecisionQuestion(Body):
    type: Literal["predicate", "choice", "score"]
    instructions: str | FailFastList[Part]
    name: str | None = None
    choices: FailFastList[Option] = Field(default=[])
    levels: FailFastList[Level] = Field(default=[])

    @model_validator(mode="after")
    def _check(self) -> "DecisionQuestion":
        for field, kind in (("choices", "choice"), ("levels", "score")):
            if bool(getattr(self, field)) != (self.type == kind):
                raise RequestError(f"a question needs {field} if its type is {kind}, and otherwise takes none", field)
        try:
            self.question()
        except RequestError as error:
            raise RequestError(str(error), "levels" if self.levels else "choices") from None
        return self

    def question(self) -> Question:
        instructions = as_content(self.instructions)
        if self.type == "predicate":
            # These labels mean nothing apart from the question, which a small model loses if the input comes between.
            return Question(["Yes", "No"], instructions, follows_input=True)
        if self.type == "score":
            levels = self.levels
            return Question([level.label for level in levels], instructions, [level.description for level in levels])
        values = [choice.value for choice in self.choices]
        # As JSON, a blank text can be seen, and "true" differs from true.
        booleans = [json.dumps(value) for value in values if isinstance(value, bool)]
        labels = [v if isinstance(v, str) and v.strip() and v not in booleans else json.dumps(v) for v in values]
        return Question(labels, instructions, [choice.description for choice in self.choices])

    def answer(self, chances: list[float]) -> dict[str, Any]:
        answer: dict[str, Any] = {"type": self.type, "name": self.name}
        if self.type == "predicate":
            return answer | {"probability": chances[0]}
        listed: list[dict[str, Any]]
        if self.type == "choice":
            listed = [{"value": choice.value} for choice in self.choices]
            answer["choice"] = self.choices[chances.index(max(chances))].value
        else:
            listed = [{"value": index, "label": level.label} for index, level in enumerate(self.levels)]
            answer["score"] = sum(index * chance for index, chance in enumerate(chances))
        listed = [each | {"probability": chance} for each, chance in zip(listed, chances, strict=True)]
        return answer | {"confidence": max(chances), "probabilities": listed}


class DecisionRequest(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"stream": (False,)}

    model: str | None = None
    input: str | FailFastList[Item]
    questions: FailFastList[DecisionQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)
    priority: int = 0

    def build(self, model: LoadedModel, image_hosts: Collection[str]) -> Request:
        messages = as_messages(self._items())
        request = decision_request(model, ((messages, each.question()) for each in self.questions), image_hosts)
        return replace(request, priority=self.priority)

    def response_body(self, name: str, results: list[Result]) -> dict[str, Any]:
        tokens = sum(result.usage.prompt_tokens for result in results)
        cached = sum(result.usage.cached_tokens for result in results)
        usage = {
            "input_tokens": tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tokens,
        }
        answers = [each.answer(probabilities(result)) for each, result in zip(self.questions, results, strict=True)]
        return {"model": name, "answers": answers, "usage": usage}

    def _items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(content=self.input)]
        calls = {item.call_id for item in self.input if item.type.endswith("_call")}
        for index, item in enumerate(self.input):
            if item.type.endswith("_output") and item.call_id not in calls:
                field = f"input[{index}].call_id"
                raise RequestError(f"{field} is {item.call_id!r:.80}, which no call in input has; add that call", field)
            if item.model_fields_set <= {"id", "type"}:
                raise RequestError(
                    f"input[{index}] has no content; send the item itself, not its id", f"input[{index}]"
                )
        return self.input


@router.post("/v1/decisions")
@router.post("/decisions", include_in_schema=False)
async def create_decision(body: DecisionRequest, service: ServiceDep) -> Response:
    lease = await service.load(body.model)
    generation = await service.generate(lease, lambda model: body.build(model, service.image_hosts))
    return await generation.respond(lambda results: body.response_body(generation.name, results))
