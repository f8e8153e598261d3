"""shoal perplexity"""

import json
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from shoal._errors import RequestError
from shoal._literals import Quant
from shoal.cli import print_table
from shoal.cli.flags import Flags, JsonFlag, ModelArgument, decode_input, with_option_flags
from shoal.library.engine import Engine
from shoal.library.perplexity import Measurement, mean_and_error, measure
from shoal.options import ModelOptions

_FLAGS = ["backend", "device", "quant", "threads", "memory", "gpu_memory", "kv_type"]


@with_option_flags
def perplexity(
    options: Annotated[ModelOptions, Flags(_FLAGS)],
    model: ModelArgument,
    file: Annotated[Path, Argument(help="A text file; `-` is standard input.")],
    against: Annotated[
        str | None, Option(metavar="MODEL", help="A better file of the same model, to measure the difference from.")
    ] = None,
    against_quant: Annotated[Quant | None, Option(help="How to quantise that one.  [default: none]")] = None,
    window: Annotated[int, Option(min=4, help="Tokens in a window, of which the second half is scored.")] = 512,
    windows: Annotated[int | None, Option(min=1, metavar="N", help="Score only the first N windows.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure how well a model predicts a text, and with --against, what a quantisation loses.

    \b
    shoal perplexity model-Q4_K_M.gguf book.txt
    shoal perplexity model-Q4_K_M.gguf book.txt --against model-F16.gguf
    """
    if against_quant and not against:
        raise RequestError("--against-quant applies to the model of --against; add that, or leave it out")
    text = decode_input(sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes(), str(file))
    given: dict[str, Any] = options.given() | {"drafts": False, "ctx_size": window}
    with ExitStack() as opened:
        engine = opened.enter_context(Engine(model, **given))
        base_options: dict[str, Any] = given | {"quant": against_quant or "none", "kv_type": "f16"}
        base = opened.enter_context(Engine(against, **base_options)) if against else None
        figures = _figures(measure(engine, text, window, windows, base))
        names = {"model": engine.system_fingerprint} | ({"against": base.system_fingerprint} if base else {})
    if as_json:
        return print(json.dumps(names | {"window": window} | figures))
    print_table([*names.items(), *_rows(figures, window)])


def _figures(measured: Measurement) -> dict[str, Any]:
    figures: dict[str, Any] = {"windows": measured.windows, "tokens": len(measured.losses)}
    for name, losses in (("perplexity", measured.losses), ("against_perplexity", measured.base_losses)):
        if losses:
            mean, error = mean_and_error(losses)
            figures |= {name: math.exp(min(mean, 700)), f"{name}_error": math.exp(min(mean, 700)) * error}
    if measured.divergences:
        for name, values in (("kl_divergence", measured.divergences), ("same_top_token", measured.agreements)):
            figures[name], figures[f"{name}_error"] = mean_and_error(values)
        figures["kl_divergence_99"] = float(np.quantile(measured.divergences, 0.99))
    return figures


def _rows(figures: dict[str, Any], window: int) -> list[tuple[str, str]]:
    def shown(name: str, form: str) -> str:
        return f"{figures[name]:{form}} ± {figures[f'{name}_error']:{form}}"

    rows = [("scored", f"{figures['tokens']:,} tokens, in {figures['windows']:,} windows of {window:,}")]
    rows.append(("perplexity", shown("perplexity", ".4f")))
    if "kl_divergence" in figures:
        rows += [
            ("perplexity against", shown("against_perplexity", ".4f")),
            ("KL divergence", f"{shown('kl_divergence', '.5f')}; 99% are under {figures['kl_divergence_99']:.5f}"),
            ("same top token", shown("same_top_token", ".2%")),
        ]
    return rows
