"""Real agents, through `shoal launch`, on a scripted model: `python -m tests.support.agents NODE_MODULES [AGENT...]`.

Install them first: `npm install --prefix FOLDER @openai/codex opencode-ai @anthropic-ai/claude-code ai @ai-sdk/openai`.
They check for updates and send telemetry, so they and the server run in a network namespace with only loopback, and
each gets an empty home, a cleared environment and a made-up key.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from shoal.checkpoints.locate import locate
from tests.support.chats.scripted_chat import ScriptedChat, hermes_call
from tests.support.models import SMOL, write_folder
from tests.support.network import ROOT, isolated
from tests.support.serving import serving

TASK = "Find the note in this folder, read it, and tell me the password."
NOTE, PASSWORD = "note-4711.txt", "password-herring-83"
KEY = "a-made-up-key"

_AI_SDK = """
import { generateText, jsonSchema, stepCountIs } from "ai";
import { createOpenAI } from "@ai-sdk/openai";
import fs from "node:fs";
const inputSchema = jsonSchema({ type: "object", properties: { path: { type: "string" } } });
const { text } = await generateText({
  model: createOpenAI({ baseURL: process.argv[2] })("gpt-5"), prompt: process.argv[3], stopWhen: stepCountIs(5),
  system: "You work in a folder of files. ".repeat(400),
  tools: {
    list: { inputSchema, execute: async ({ path }) => fs.readdirSync(path) },
    read: { inputSchema, execute: async ({ path }) => fs.readFileSync(path, "utf8") },
  },
});
console.log(text);
"""


def launched(agent, program, home, *arguments):
    """`shoal launch`, which finds the agent's own program on the PATH."""
    (home / "bin").mkdir()
    (home / "bin" / agent).symlink_to(program)
    return [sys.executable, "-m", "shoal", "launch", agent, "--", *arguments], {"SHOAL_HOME": os.environ["SHOAL_HOME"]}


def codex(modules, home, url):
    program = next(modules.glob("@openai/codex-*/vendor/*/bin/codex"))
    calls = ("exec_command", {"cmd": "ls"}), ("exec_command", {"cmd": f"cat {NOTE}"})
    return *launched("codex", program, home, "exec", "--skip-git-repo-check", "--sandbox", "read-only", TASK), calls


def opencode(modules, home, url):
    calls = ("bash", {"command": "ls", "description": "List"}), ("read", {"filePath": str(home / "project" / NOTE)})
    return *launched("opencode", min(modules.glob("opencode-*/bin/opencode")), home, "run", TASK), calls


def claude(modules, home, url):
    calls = ("Bash", {"command": "ls"}), ("Read", {"file_path": str(home / "project" / NOTE)})
    return *launched("claude", next(modules.glob("@anthropic-ai/claude-code-*/claude")), home, "-p", TASK), calls


def ai_sdk(modules, home, url):
    (home / "node_modules").symlink_to(modules)
    (home / "agent.mjs").write_text(_AI_SDK)
    calls = ("list", {"path": "."}), ("read", {"path": NOTE})
    return ["node", home / "agent.mjs", f"{url}/v1", TASK], {"OPENAI_API_KEY": KEY}, calls


AGENTS = {each.__name__: each for each in (codex, opencode, claude, ai_sdk)}


def find_the_password(calls):
    """A model that knows the note's name and the password only once its prompt has them."""

    def reply(prompt):
        if f'"{calls[0][0]}"' not in prompt:  # a request on the side, as for a title
            return "A title"
        if found := re.search(r"password-\w+-\d+", prompt):
            return f"It is {found[0]}."
        return "Let me look.\n" + hermes_call(*calls[NOTE in prompt])

    return reply


def run(agent, modules, server, model, home):
    (home / "project").mkdir(parents=True)
    (home / "project" / NOTE).write_text(PASSWORD)
    command, variables, calls = AGENTS[agent](modules, home, server.url)
    model.reply, model.turns = find_the_password(calls), []
    variables |= {"HOME": str(home), "PATH": f"{home}/bin:/usr/local/bin:/usr/bin:/bin"}
    done = subprocess.run(
        command, cwd=home / "project", env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=300
    )
    assert f"It is {PASSWORD}." in done.stdout.decode(), (done.stdout + done.stderr).decode()
    turns = [turn for turn in model.turns if turn.reply != "A title"]
    print(agent, *(f"{turn.cached_tokens}/{turn.prompt_tokens}" for turn in turns), "tokens cached", flush=True)
    assert len(turns) == 3 and all(turn.cached_tokens > 0.9 * turn.prompt_tokens for turn in turns[1:])


def write_model(folder, smol):
    """Tiny weights under a real tokenizer, since an agent's prompt has some 50,000 bytes."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    write_folder(folder, vocab_size=49152, max_position_embeddings=65536, eos_token_id=2, **sizes)
    (folder / "tokenizer.json").write_bytes((smol / "tokenizer.json").read_bytes())
    return folder


def main(modules, *agents):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agents")))
        inner = [sys.executable, "-m", "tests.support.agents", "--isolated", Path(modules).resolve()]
        model = write_model(folder / "tiny", Path(locate(SMOL)))
        return subprocess.run([*isolated(stack).enter, *inner, model, *(agents or AGENTS)], cwd=ROOT).returncode


def main_isolated(modules, folder, *agents):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this without --isolated"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_HOME", f"{folder}-home")
        with serving(folder, access={"api_key": KEY}, is_found=True, threads=1) as server:
            model = ScriptedChat(patch)
            for agent in agents:
                run(agent, Path(modules), server, model, Path(folder).with_name(agent))


if __name__ == "__main__":
    sys.exit(main_isolated(*sys.argv[2:]) if sys.argv[1] == "--isolated" else main(*sys.argv[1:]))
