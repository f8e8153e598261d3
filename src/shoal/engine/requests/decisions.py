"""From questions to the request that scores their labels, and from its results to probabilities."""

from collections.abc import Collection, Iterable, Iterator

from shoal._errors import ContextError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.prompts import encode_chat, packed
from shoal.engine.requests.request import Request, check_purpose
from shoal.engine.requests.results import Chunk
from shoal.models import maths
from shoal.text.chat.labels import Label, prompt_up_to_label, tokenise_labels
from shoal.text.chat.questions import Messages, Question
from shoal.text.pictures.picture import Picture
from shoal.text.pictures.sources import PictureSource


def decision_request(
    model: LoadedModel, asked: Iterable[tuple[Messages, Question]], image_hosts: Collection[str] = ()
) -> Request:
    """A request with a prompt for each question. `probabilities` reads each one's result."""
    check_purpose(model, "generate")
    vocabulary, labels, pictures = model.vocabulary, list[list[Label]](), list[list[Picture]]()
    known: dict[PictureSource, Picture] = {}

    def prompts() -> Iterator[list[int]]:
        for messages, question in asked:
            prompt = prompt_up_to_label(vocabulary, question.asked_of(messages))
            tokens, own_pictures = encode_chat(prompt, model, image_hosts, model.ctx_size, known)
            tokens[-1:], own_labels = tokenise_labels(vocabulary, prompt, question.labels)
            pictures.append(own_pictures)
            labels.append(own_labels)
            if (length := len(tokens) + max(len(label.tokens) for label in own_labels)) > model.ctx_size:
                raise ContextError(length, model.ctx_size)
            yield tokens

    return Request(packed(prompts(), "input"), Sampling(max_tokens=0), streamed=False, pictures=pictures, labels=labels)


def probabilities(result: Chunk) -> list[float]:
    """For each label, the chance that the model names it, given that it names one of them."""
    total = maths.log_sum_exp(result._label_logprobs)
    return [maths.exp(logprob - total) for logprob in result._label_logprobs]
