"""/v1/decisions"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from shoal._errors import RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import decision_request, probabilities
from shoal.engine.request import ScoreRequest
from shoal.engine.results import Result
from shoal.service.call import Call
from shoal.service.dialects.fields import Body, FailFastList, SchedulingFields
from shoal.service.dialects.openai.chat import Message
from shoal.service.dialects.openai.response_input import InputContentPart, InputItem, as_content, as_messages
from shoal.text.chat.questions import PROMPT_VERSION, Messages, Question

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
            return Question(["Yes", "No"], instructions, kind="predicate")
        if self.type == "score":
            descriptions = [level.description for level in self.levels]
            return Question([level.label for level in self.levels], instructions, descriptions, "score")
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


class DecisionRequest(SchedulingFields):
    neutral_values: ClassVar[Mapping[str, Sequence[Any]]] = {"stream": (False,)}

    input: str | FailFastList[Item]
    questions: FailFastList[DecisionQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)

    def build(self, model: LoadedModel, call: Call) -> ScoreRequest:
        return _score_request(model, as_messages(self._items()), self.questions, call)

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


async def create_decision(body: DecisionRequest, call: Call) -> Any:
    lease = await call.load_for(body)
    running = await call.start(lease, lambda model: body.build(model, call))
    return await running.answer(lambda results: _response_body(running.name, body.questions, results))


class ChatToLabel(SchedulingFields):
    """A job's row, whose own prompt asks the question that the job's choices answer."""

    messages: FailFastList[Message] = Field(min_length=1)


async def label_chat(body: ChatToLabel, call: Call) -> Any:
    """Answers as /v1/decisions does."""
    assert call.job
    choices = [Option(value=each) for each in call.job.options.choices]
    questions = [DecisionQuestion(type="choice", instructions="", choices=choices)]
    messages = [message.model_dump() for message in body.messages]
    if call.job_system is not None:
        messages.insert(0, {"role": "system", "content": call.job_system})
    lease = await call.load_for(body)
    running = await call.start(lease, lambda model: _score_request(model, messages, questions, call))
    return await running.answer(lambda results: _response_body(running.name, questions, results))


def _score_request(
    model: LoadedModel, messages: Messages, questions: Sequence[DecisionQuestion], call: Call
) -> ScoreRequest:
    version = call.job.question_version if call.job else PROMPT_VERSION
    asked = ((messages, replace(each.question(), version=version)) for each in questions)
    return decision_request(model, asked, call.image_hosts)


def _response_body(name: str, questions: Sequence[DecisionQuestion], results: list[Result]) -> dict[str, Any]:
    tokens = sum(result.usage.prompt_tokens for result in results)
    cached = sum(result.usage.cached_tokens for result in results)
    usage = {
        "input_tokens": tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens,
    }
    answers = [each.answer(probabilities(result)) for each, result in zip(questions, results, strict=True)]
    return {"model": name, "answers": answers, "usage": usage}
