"""shoal bench"""

import json
from contextlib import closing
from typing import Annotated

from typer import Option

from shoal._errors import RequestError
from shoal.cli.flags import Flags, ModelArgument, with_option_flags
from shoal.engine.bench import measure
from shoal.engine.runner import Runner
from shoal.options import LoadOptions, ModelOptions

_COLUMNS = {
    "pp": "PP",
    "tg": "TG",
    "pl": "B",
    "n_kv": "N_KV",
    "t_pp": "T_PP s",
    "speed_pp": "S_PP t/s",
    "t_tg": "T_TG s",
    "speed_tg": "S_TG t/s",
    "t": "T s",
    "speed": "S t/s",
}


@with_option_flags
def bench(
    loading: Annotated[
        ModelOptions, Flags(["backend", "device", "quant", "threads", "gpu_memory", "ctx_size", "kv_tokens"])
    ],
    model: ModelArgument,
    pp: Annotated[str, Option(help="Prompt tokens for each request; commas give several.")] = "128",
    tg: Annotated[str, Option(help="Tokens to generate for each request; commas give several.")] = "32",
    pl: Annotated[str, Option(help="Requests at once; commas give several.")] = "1,2,4,16",
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each row.")] = False,
    parallel: Annotated[int | None, Option(help="Requests in a batch.  [default: the largest --pl]")] = None,
) -> None:
    """Measure prefill and decode speed, in the columns of llama.cpp's batched benchmark. Drafts are off.

    \b
    shoal bench model.gguf --pp 512 --tg 64 --pl 1,4,16
    """
    rows = [
        (p, t, b)
        for p in _parse_counts("pp", pp, 1)
        for t in _parse_counts("tg", tg, 0)
        for b in _parse_counts("pl", pl, 1)
    ]
    largest = max(batch for _, _, batch in rows)
    if parallel is not None and parallel < largest:
        raise RequestError(f"--pl {largest} is above --parallel {parallel}; lower the first or raise the second")
    options = LoadOptions.taken_from(loading, parallel=parallel or largest, drafts=False)
    with closing(Runner.local(model, options)) as runner:
        loaded = runner.model
        needed = max(batch * (prompt + steps + 2 * loaded.page_size) for prompt, steps, batch in rows)
        if needed > loaded.kv_tokens and largest > 1:
            raise RequestError(
                f"these rows need {needed:,} tokens of KV and the pool has {loaded.kv_tokens:,}; raise --kv-tokens"
            )
        # The first step commits memory, and calibrates the step budget.
        measure(runner, min(32, loaded.ctx_size // 2), 0, 1)
        if not as_json:
            print("|" + "|".join(f"{title:>10} " for title in _COLUMNS.values()) + "|")
            print("|" + "|".join("-" * 11 for _ in _COLUMNS) + "|")
        for row in rows:
            figures = {name: round(value, 2 if "speed" in name else 4) for name, value in measure(runner, *row).items()}
            cells = "|" + "|".join(f"{figures[name]:>10} " for name in _COLUMNS) + "|"
            print(json.dumps(figures) if as_json else cells, flush=True)


def _parse_counts(flag: str, text: str, minimum: int) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and minimum <= int(part) <= 1 << 24 for part in parts):
        raise RequestError(f"--{flag} is {text!r}; use whole numbers of {minimum} or more, as in 1,2,4")
    return [int(part) for part in parts]
