"""Who calls the service, what each may do, and what each has used."""

import math
import threading
import time
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from shoal._errors import BusyError, ShoalError
from shoal.engine.stats import Trace
from shoal.service.bodies import BodyBudget

MAX_CHOICES_IN_FLIGHT = 65536  # for each key


@dataclass(frozen=True)
class Caller:
    """A named API key. The default is the only user of a server that has no named keys, who may do and see all."""

    key_name: str = ""  # empty on a server that has no API keys
    is_admin: bool = True
    is_only_user: bool = True
    shares_cache: bool = True
    max_requests: int | None = None  # in flight
    tokens_per_minute: int | None = None
    may_load: bool = True  # False for a GET that another site's page may have sent
    may_download: bool = True  # False for a request of the dashboard, until its user agrees

    @property
    def cache_owner(self) -> str:
        return "" if self.shares_cache else self.key_name

    def owns(self, key_name: str) -> bool:
        """Whether it may see what was stored under that key. What was stored under none is the admins'."""
        return self.is_only_user or key_name == self.key_name or (self.is_admin and not key_name)

    def may_see_use_of(self, key_name: str) -> bool:
        return self.is_admin or key_name == self.key_name

    def check_admin(self, action: str) -> None:
        if not self.is_admin:
            raise ShoalError(
                f"only an admin may {action}; ask one, or have {self.key_name} named in `admin_keys`", code="forbidden"
            )


@dataclass
class TokenCounts:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


@dataclass(eq=False)
class Ticket:
    """One call's entry in its key's account."""

    is_job: bool  # a job's rows yield to every other request, so their key's limits don't apply to them
    prompt_tokens: int = 0
    choices: int = 0
    trace: Trace | None = None  # once it is submitted
    metered: int = 0  # its tokens that are in the bucket so far

    @property
    def is_in_flight(self) -> bool:
        return not (self.is_job or (self.trace and self.trace.ended))


class Account:
    """One key's requests in flight, its use so far, and the memory and threads that prepare its requests.

    Tokens are limited by a leaky bucket. A request may start while the bucket is not full, and is never cut short, so
    a long one overfills it and delays the next. It is thread-safe.
    """

    def __init__(self) -> None:
        self.bodies = BodyBudget()
        self.usage: dict[str, TokenCounts] = {}  # by model; it outlives the model's unloading
        self._tickets: set[Ticket] = set()
        self._bucket, self._drained_at = 0.0, time.monotonic()
        self._lock = threading.Lock()

    def open(self, ticket: Ticket, caller: Caller) -> None:
        """Raises if the key has reached a limit."""
        with self._lock:
            if not ticket.is_job:
                self._check_tokens(caller)
                if (most := caller.max_requests) and sum(each.is_in_flight for each in self._tickets) >= most:
                    raise BusyError(
                        f"this key's limit of requests in flight is {most:,}; "
                        "wait for one to end, or raise `key_max_requests`"
                    )
            self._tickets.add(ticket)

    def reserve(self, ticket: Ticket, caller: Caller, prompt_tokens: int, choices: int) -> None:
        """Check and count a request's prompts in one step, so that requests that arrive together can't all pass."""
        with self._lock:
            if not ticket.is_job:
                self._check_tokens(caller)
            if sum(each.choices for each in self._tickets) > MAX_CHOICES_IN_FLIGHT:
                raise BusyError(f"your queue is full, with over {MAX_CHOICES_IN_FLIGHT:,} choices; try again shortly")
            ticket.prompt_tokens, ticket.choices = prompt_tokens, choices

    def close(self, ticket: Ticket, caller: Caller) -> None:
        with self._lock:
            if ticket in self._tickets:
                ticket.prompt_tokens = ticket.prompt_tokens if ticket.trace else 0  # it was refused after all
                self._meter([ticket], caller)
                self._tickets.remove(ticket)

    def add_usage(self, model: str, counts: TokenCounts) -> None:
        with self._lock:
            before = astuple(self.usage.get(model, TokenCounts()))
            self.usage[model] = TokenCounts(*(old + new for old, new in zip(before, astuple(counts), strict=True)))

    def _check_tokens(self, caller: Caller) -> None:
        self._meter(self._tickets, caller)
        if (limit := caller.tokens_per_minute) and self._bucket >= limit:
            seconds = math.floor((self._bucket - limit) * 60 / limit) + 1
            raise BusyError(
                f"this key's limit of tokens a minute is {limit:,}; "
                f"try again in {seconds:,} s, or raise `key_tokens_per_minute`",
                seconds,
            )

    def _meter(self, tickets: Iterable[Ticket], caller: Caller) -> None:
        """Drain the bucket up to now, and add the tokens that these requests have had since they were last metered."""
        if not caller.tokens_per_minute:
            return
        before, self._drained_at = self._drained_at, time.monotonic()
        self._bucket = max(0.0, self._bucket - (self._drained_at - before) * caller.tokens_per_minute / 60)
        for ticket in (each for each in tickets if not each.is_job):
            tokens = ticket.prompt_tokens + (ticket.trace.generated_tokens if ticket.trace else 0)
            self._bucket, ticket.metered = self._bucket + tokens - ticket.metered, tokens
