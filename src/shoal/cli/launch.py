"""shoal launch"""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import Annotated

from typer import Argument, Exit

from shoal import _host
from shoal._errors import RequestError, ShoalError
from shoal._local_server import LocalServer, folder
from shoal.cli.flags import Flags, complete_model, with_option_flags
from shoal.cli.served import HostedCopy, wanted
from shoal.options import COMMAND_FLAGS, ModelOptions

log = logging.getLogger(__name__)

_FLAGS = ["backend", "device", "quant", "threads", "memory", "gpu_memory", "ctx_size", "kv_type", "draft"]
_LEAST_CONTEXT = 16384  # an agent's first request alone has up to 12,000 tokens
_KEY_VARIABLE = "SHOAL_AGENT_KEY"

# An agent's first arguments, and its variables.
Setup = tuple[list[str], dict[str, str]]


class Agent(StrEnum):
    codex = "codex"
    claude = "claude"
    opencode = "opencode"


def _codex(model: HostedCopy, key: str) -> Setup:
    provider = {"name": "Shoal", "base_url": f"{model.server.url}/v1", "env_key": _KEY_VARIABLE}
    settings = {"model": model.name, "model_provider": "shoal", "model_context_window": model.context}
    settings |= {f"model_providers.shoal.{name}": value for name, value in provider.items()}
    values = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return [word for value in values for word in ("--config", value)], {_KEY_VARIABLE: key}


def _claude(model: HostedCopy, key: str) -> Setup:
    roles = (f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))
    variables = dict.fromkeys(("ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *roles), model.name)
    variables |= dict.fromkeys((f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")), "")
    variables |= {"ANTHROPIC_BASE_URL": model.server.url, "ANTHROPIC_API_KEY": ""}
    variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(model.context)
    # The user's settings files beat the environment, and this flag beats them. Others can read it, so it has no key.
    return ["--settings", json.dumps({"env": variables})], variables | {"ANTHROPIC_AUTH_TOKEN": key}


def _opencode(model: HostedCopy, key: str) -> Setup:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Shoal",
        "options": {"baseURL": f"{model.server.url}/v1", "apiKey": key},
        "models": {model.name: {"limit": {"context": model.context, "output": min(model.context // 4, 16384)}}},
    }
    config = dict.fromkeys(("model", "small_model"), f"shoal/{model.name}") | {"provider": {"shoal": provider}}
    return [], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}


_AGENTS: dict[Agent, tuple[Callable[[HostedCopy, str], Setup], str]] = {  # with its package on npm
    Agent.codex: (_codex, "@openai/codex"),
    Agent.claude: (_claude, "@anthropic-ai/claude-code"),
    Agent.opencode: (_opencode, "opencode-ai"),
}


@with_option_flags
def launch(
    options: Annotated[ModelOptions, Flags(_FLAGS)],
    agent: Agent,
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL] [-- ARGUMENT...]", help="What follows -- is the agent's.", autocompletion=complete_model
        ),
    ] = None,
) -> None:
    """Run a coding agent on a model here. It starts a server if need be, and changes none of the agent's settings.

    \b
    shoal launch codex Qwen/Qwen3-8B
    shoal launch opencode -- run "Explain this repository."
    """
    passed = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    own, (setup, package) = (words or [])[: len(words or []) - len(passed)], _AGENTS[agent]
    if len(own) > 1:
        raise RequestError(f"{own[1]!r:.60} comes after the model; put -- before the agent's own arguments")
    if not (program := shutil.which(agent)):
        raise ShoalError(f"{agent} is not on the PATH; install it with `npm install -g {package}`")
    with _hosted(own[0] if own else None, options) as model:
        if model.context < _LEAST_CONTEXT:
            log.warning(
                "%s has a context of %s tokens, which is too few for an agent", model.name, f"{model.context:,}"
            )
        log.info("%s runs on %s, at %s", agent, model.name, model.server.url)
        arguments, variables = setup(model, model.server.secret if model.needs_key else "none")
        for name in ("NO_PROXY", "no_proxy"):  # or a proxy would get the prompts
            others = os.environ.get(name) or os.environ.get(name.swapcase())
            variables[name] = ",".join(filter(None, (others, model.server.host)))
        with subprocess.Popen([program, *arguments, *passed], env=os.environ | variables) as process:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the agent too
            for name in ("SIGTERM", "SIGHUP"):
                if hasattr(signal, name):
                    signal.signal(getattr(signal, name), lambda *_: process.terminate())
    raise Exit(process.returncode if process.returncode >= 0 else 128 - process.returncode)


@contextmanager
def _hosted(model: str | None, options: ModelOptions) -> Iterator[HostedCopy]:
    """A server that a launch has started stops when the last launch that uses it ends."""
    if not (hosted := HostedCopy.find(model, options)):
        from shoal.cli.offer import choose_model

        hosted = _start_server(model or choose_model(options), options)
    users = hosted.server.path.with_suffix(".users")
    with suppress(FileNotFoundError):  # if someone else started it
        (users / str(os.getpid())).touch()
    try:
        yield hosted
    finally:
        (users / str(os.getpid())).unlink(missing_ok=True)
        if users.is_dir() and not any(_host.is_running(int(each.name)) for each in users.iterdir()):
            shutil.rmtree(users, ignore_errors=True)
            if hosted.server in LocalServer.running():
                os.kill(hosted.server.process, signal.SIGTERM)


def _start_server(model: str, options: ModelOptions) -> HostedCopy:
    """It shows the server's log until the model has loaded, since a download can take long."""
    flags = [word for name, value in options.given().items() for word in (COMMAND_FLAGS(name, None) or "", str(value))]
    address = "--host", "127.0.0.1", "--port", "0", "--idle-timeout", "30m", "--log-format", "text"
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder() / "launch.log"
    with suppress(OSError):
        path.unlink()
    with path.open("ab") as output, path.open(errors="replace") as lines:
        command = [sys.executable, "-m", "shoal", "serve", *flags, *address, "--", model]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            shown = ""
            while not (ready := re.search(r"serving on (\S+)\n", shown)):
                has_ended, new = process.poll() is not None, lines.read()
                print(new, end="", file=sys.stderr, flush=True)
                if has_ended:
                    raise ShoalError(f"the server for {model} did not start; its log is above")
                shown += new
                time.sleep(0.05)
            server = next(each for each in LocalServer.running() if each.url == ready[1])
            hosted = HostedCopy(server, **server.ask("/local/load", wanted(model)))
        except BaseException:
            process.terminate()
            raise
    server.path.with_suffix(".users").mkdir(exist_ok=True)
    return hosted
