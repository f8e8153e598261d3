"""The ways in which requests ask for more or less reasoning. All are hints, so any value is accepted."""

from shoal.api.dialects.fields import Body


class Thinking(Body):
    """Anthropic's form."""

    type: str = "adaptive"
    budget_tokens: int | None = None

    def think(self, effort: str | None) -> bool | str | None:
        """`Conversation.think`, given the effort that the request has beside this."""
        if self.type == "disabled" or effort == "none":
            return False
        return effort or (True if self.type == "enabled" else None)


class Reasoning(Body):
    """OpenAI's form, with OpenRouter's `enabled` and `max_tokens`."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class ReasoningFields(Body):
    """Every form, as clients of OpenAI's routes send them all."""

    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    thinking: Thinking = Thinking()
    reasoning_budget_tokens: int | None = None  # llama.cpp's, as is the next
    thinking_budget_tokens: int | None = None
    thinking_token_budget: int | None = None  # vLLM's

    def think(self) -> bool | str | None:
        think = self.thinking.think(self.reasoning_effort or self.reasoning.effort)
        return self.reasoning.enabled if think is None or self.reasoning.enabled is False else think

    def thinking_budget(self) -> int | None:
        return first_budget(
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self.thinking.budget_tokens,
            self.reasoning.max_tokens,
        )


def first_budget(*budgets: int | None) -> int | None:
    """A negative budget means no limit."""
    return next((budget for budget in budgets if budget is not None and budget >= 0), None)
