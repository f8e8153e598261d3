"""A conversation, and the prompt, grammar and reply parser that it needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from shoal._errors import RequestError
from shoal.text.chat.capabilities import capabilities_of, thinking_variables
from shoal.text.chat.messages import (
    Message,
    escape_message,
    escape_value,
    is_file,
    normalise_message,
    with_files_read,
    with_picture_markers,
)
from shoal.text.chat.rendering import RESULT_MARKERS, render_history
from shoal.text.chat.replies import ReplyFormat
from shoal.text.chat.reply_plan import ReplyOptions, chat_format, plan_reply
from shoal.text.chat.syntax import HERMES
from shoal.text.chat.template import template_source
from shoal.text.chat.tools import Tool
from shoal.text.constraints.constraint import Constraint
from shoal.text.picture_source import PictureSource
from shoal.text.tokenizers.escaping import ControlTokens, unescape
from shoal.text.tokenizers.vocabulary import MAX_COUNTED_TOKENS, TokenizerConfig, Vocabulary, tokens_within

MAX_PICTURES = 64
MAX_FILES = 32
MAX_MESSAGES = 16384  # each tool call counts as a message too


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation, with the grammar and the format of its reply."""

    escaped_text: str  # the control tokens in the request's own text are escaped
    controls: ControlTokens
    constraint: Constraint | None
    reply: ReplyFormat
    pictures: Mapping[str, PictureSource] = field(default_factory=dict)  # in prompt order, keyed by request field

    @property
    def text(self) -> str:
        return unescape(self.escaped_text)

    def tokens(self, vocabulary: Vocabulary, limit: int = MAX_COUNTED_TOKENS) -> list[int]:
        """Raises `ContextError` if the prompt has far more than `limit` tokens."""
        config, start = vocabulary.config, vocabulary.surrounding_tokens[0]
        tokens = tokens_within(partial(self.controls.encode, add_special=False), self.escaped_text, limit)
        # A vision model's template may leave BOS to its processor.
        needs_start = config.chats_start_with_bos or config.accepts_images
        return start + tokens if needs_start and tokens[: len(start)] != start else tokens


@dataclass(frozen=True)
class Conversation:
    """Messages are in OpenAI's form, with text, or parts of text, image_url and file, for content."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    content_constraint: Constraint | None = None  # applies to a reply that is not a tool call
    continues: bool = False  # the last message is the start of the reply
    generation_prompt: bool = True
    think: bool | str | None = None  # off, on, or an effort; None leaves it to the template
    thinking_budget: int | None = None  # the most tokens of reasoning; a hint, like `think`
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    notes_old_pictures: bool = False  # a text model gets a note for a picture before the last turn, and not an error

    def prompt(self, vocabulary: Vocabulary) -> ChatPrompt:
        config = vocabulary.config
        messages, pictures = self._messages(config)
        has_system = messages[0]["role"] == "system"
        messages[:0] = [normalise_message(message, 0, {}) for message in config.preset.opening(has_system=has_system)]
        offered = self.tools if self.tool_choice != "none" else ()
        source = template_source(config, tools=bool(offered))
        supports = capabilities_of(source, reads_pictures=config.accepts_images)
        write = (chat_format(vocabulary, source).calls or HERMES).write
        controls = ControlTokens(vocabulary, "".join([supports.sample, write([("f", {})]), *RESULT_MARKERS]))
        try:
            messages = [escape_message(message, controls) for message in messages]
            listed = escape_value([tool.for_template() for tool in offered], controls)
            given = {k: v if k.endswith("_token") else escape_value(v, controls) for k, v in self.variables.items()}
        except RecursionError:
            raise RequestError("the request is nested too deeply; flatten its tools and calls", "messages") from None
        if pictures and not supports.shape.parts:
            messages = [with_picture_markers(message, config.picture_marker) for message in messages]
        prefill = messages.pop()["content"] if self.continues else ""
        variables = {**config.special_tokens, **thinking_variables(source, self.think, self.thinking_budget), **given}
        variables["add_generation_prompt"] = self.generation_prompt or self.continues
        text = render_history(source, supports, messages, listed, write, variables)
        options = ReplyOptions(
            tools=offered,
            requires_call=self.tool_choice == "required",
            named_tool=self.named_tool,
            parallel_calls=self.parallel_calls,
            content_constraint=self.content_constraint,
            prefill=unescape(prefill),
            think=variables.get("enable_thinking"),
            thinking_budget=self.thinking_budget,
        )
        plan = plan_reply(vocabulary, source, text, options)
        return ChatPrompt(text + plan.prompt_suffix + prefill, controls, plan.constraint, plan.format, pictures)

    def _messages(self, config: TokenizerConfig) -> tuple[list[Message], dict[str, PictureSource]]:
        pictures: dict[str, PictureSource] = {}
        last_turn, sees, messages = self._last_turn() if self.notes_old_pictures else 0, config.accepts_images, []
        contents = (message.get("content") for message in self.messages if isinstance(message, Mapping))
        if (files := sum(is_file(part) for each in contents if isinstance(each, list) for part in each)) > MAX_FILES:
            raise RequestError(f"messages has {files:,} files; send up to {MAX_FILES}", "messages")
        for index, message in enumerate(self.messages):
            read = with_files_read(message, index, with_pictures=sees, is_old=index < last_turn) if files else message
            messages.append(normalise_message(read, index, pictures if sees or index >= last_turn else None))
        if (count := sum(1 + len(message.get("tool_calls", ())) for message in messages)) > MAX_MESSAGES:
            raise RequestError(
                f"the chat has {count:,} messages and tool calls; send up to {MAX_MESSAGES:,}", "messages"
            )
        if pictures and not config.accepts_images:
            advice = "send text alone, or use one such as SmolVLM, which as a GGUF file needs its mmproj file beside it"
            reason = f", since {config.vision_refusal}" if config.vision_refusal else f"; {advice}"
            raise RequestError(f"this model reads no pictures{reason}", next(iter(pictures)))
        if len(pictures) > MAX_PICTURES:
            raise RequestError(f"messages has {len(pictures)} pictures; send up to {MAX_PICTURES}", "messages")
        if not messages or (self.continues and len(messages) == 1):
            raise RequestError("messages is empty; send at least one from the user", "messages")
        return messages, pictures

    def _last_turn(self) -> int:
        """The index of the user's last message, or of the tools' results that the assistant has yet to answer.

        Clients keep a message that was refused, and send the next one right after it. So each is a turn of its own.
        """
        history = self.messages[:-1] if self.continues else self.messages
        roles = [message.get("role") if isinstance(message, Mapping) else None for message in history]
        starts = (
            at + 1 if role == "assistant" else at for at, role in enumerate(roles) if role in ("user", "assistant")
        )
        return max(starts, default=0)
