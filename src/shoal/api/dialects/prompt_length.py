"""Counts a conversation's tokens, and cuts one that is too long."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace

from shoal._errors import ContextError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.prompts import chat_request
from shoal.engine.requests.request import Request
from shoal.text.chat.conversation import Conversation
from shoal.text.tokenizers.bounded import MAX_COUNTED_TOKENS


def count_tokens(model: LoadedModel, conversation: Conversation, image_hosts: Collection[str]) -> int:
    """An estimate, for a conversation that has more than both the context and `MAX_COUNTED_TOKENS`."""
    limit = max(model.ctx_size, MAX_COUNTED_TOKENS)
    try:
        request, _ = chat_request(model, conversation, Request([], Sampling()), image_hosts, limit=limit)
    except ContextError as error:
        return error.prompt_tokens
    return len(request.prompts[0])


def truncated(conversation: Conversation, limit: int, count: Callable[[Conversation], int]) -> Conversation:
    """Without its oldest turns, so that it has at most `limit` tokens if it can.

    System messages, the user's latest message and the last turn stay, and a call is never parted from its result.
    """
    total = count(conversation)
    if total <= limit:
        return conversation
    messages = conversation.messages
    roles = [message["role"] for message in messages]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    cuts = [index for index, role in enumerate(roles) if role == ("user" if index <= question else "assistant")]

    def from_cut(cut: int) -> Conversation:
        kept = (i for i, role in enumerate(roles) if i >= cut or i == question or role in ("system", "developer"))
        return replace(conversation, messages=[messages[index] for index in kept])

    # What is dropped grows in steps of a quarter of the limit, so that the turns between two steps share a prefix.
    step = max(limit // 4, 1)
    target = total + (limit - total) // step * step
    first = bisect_left(cuts, True, key=lambda cut: count(from_cut(cut)) <= target)
    return from_cut(cuts[min(first, len(cuts) - 1)]) if cuts else conversation
