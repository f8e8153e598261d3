"""shoal check"""

import platform
import time
from importlib.metadata import version
from typing import Annotated

from shoal import _host
from shoal._errors import ShoalError
from shoal.cli.flags import Flags, ModelArgument, with_option_flags
from shoal.library.checks import ModelCheck
from shoal.library.engine import Engine
from shoal.options import ModelOptions

_FLAGS = ["backend", "device", "quant", "threads", "memory", "gpu_memory", "ctx_size", "kv_type", "chat_template"]
_VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}


@with_option_flags
def check(options: Annotated[ModelOptions, Flags(_FLAGS)], model: ModelArgument) -> None:
    """Try what a wrongly loaded model would get wrong, and print a report that can be pasted into a bug.

    \b
    shoal check HuggingFaceTB/SmolLM2-135M-Instruct
    """
    began, failed = time.perf_counter(), []
    with Engine(model, **options.given()) as engine:
        loaded, trials = engine._runner.model, ModelCheck(engine)
        card = loaded.card
        _say("Shoal", f"{version('shoal')}, on {platform.platform(terse=True)} and {_host.processor_name()}")
        _say(
            "Model",
            f"{engine._runner.name}: {card.spec.architecture}, {card.parameter_size}, {card.container}, {card.format}",
        )
        _say("Runs on", f"{loaded.place}, with a context of {loaded.ctx_size:,}")
        _say("Can do", ", ".join(trials.abilities))
        for name, finding in trials.findings():
            _say(name.capitalize(), f"{_VERDICTS[finding.passed]:<9}{finding.detail}")
            failed += [name] * (finding.passed is False)
    _say("Time", f"{time.perf_counter() - began:.0f} s")
    if failed:
        raise ShoalError(
            f"the model failed {', '.join(failed)}, so its answers may be wrong; "
            "try another file of it, and report this output"
        )


def _say(label: str, value: str) -> None:
    print(f"{label:<14}{value}", flush=True)
