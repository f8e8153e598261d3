"""A Jinja chat template for an Ollama model whose GGUF file has none.

It is usually translated from the Modelfile's TEMPLATE, which is written in Go's text/template.
"""

import json
import logging
import re
from collections import ChainMap, deque
from collections.abc import Callable
from pathlib import Path

from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.ollama import store

log = logging.getLogger(__name__)

# The chat formats that Ollama writes in code, by its renderer's name: each one's file, and that file's variables.
_FORMATS: dict[str, tuple[str, dict[str, bool]]] = {
    "gemma4": ("gemma4", {}),
    "gemma4-small": ("gemma4", {"is_large": False}),
    "gemma4-large": ("gemma4", {"is_large": True}),
    "glm-4.7": ("glm", {}),
    "laguna": ("laguna", {}),
    "lfm2": ("lfm2", {"reasons": False}),
    "lfm2-thinking": ("lfm2", {"reasons": True}),
    "nemotron-3-nano": ("qwen_xml", {"is_nemotron": True}),
    "qwen3-coder": ("qwen_xml", {"is_nemotron": False}),
    "qwen3-vl-instruct": ("qwen3_vl", {"reasons": False}),
    "qwen3-vl-thinking": ("qwen3_vl", {"reasons": True}),
    "qwen3.5": ("qwen3_5", {}),
}

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"(?:\s*{{{{-\s|{{{{)(\s*/\*.*?\*/\s*?|(?:{_STRING}|[^\"`])*?)(?:\s-}}}}\s*|}}}})", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|:=|[(|,=]|\)(?:\.\w+)*|[^\s()|,=:]+")

# Ollama joins consecutive messages of one role, and prints a tool or a call's arguments as JSON.
_PRELUDE = """
{% macro json(v) %}{{ v | tojson(separators=(',', ':')) }}{% endmacro %}
{% macro show(v) %}{{ v if v is string or v is undefined else json(v) }}{% endmacro %}
{% macro typescript(p) %}
{% set names = {'string': 'string', 'number': 'number', 'integer': 'number', 'boolean': 'boolean', 'null': 'null',
                'array': 'any[]', 'object': 'Record<string, any>'} %}
{% for each in p.anyOf or ([p.type] if p.type is string else p.type) or ['any'] %}
{{ ' | ' if not loop.first }}{{ names.get(each, 'any') if each is string else typescript(each) }}{% endfor %}
{% endmacro %}
{% set go = namespace(chat=[], names={}) %}
{% for m in messages %}
{% if m.content and m.content is not string %}{{ raise_exception('content must be text') }}{% endif %}
{% for call in m.tool_calls or [] %}{% set go.names = dict(go.names, **{call.id or '': call.function.name}) %}
{% endfor %}
{% set joins = go.chat and go.chat[-1].role == m.role != 'tool' %}
{% set content = go.chat[-1].content ~ '\\n\\n' ~ m.content if joins else m.content or '' %}
{% set go.chat = (go.chat[:-1] if joins else go.chat) + [{'role': m.role, 'content': content,
    'thinking': m.thinking or '', 'tool_calls': m.tool_calls or [], 'tool_call_id': m.tool_call_id or '',
    'tool_name': m.name or go.names.get(m.tool_call_id, '')}] %}
{% endfor %}
""".lstrip()
_THINKING = """'think': enable_thinking is true, 'is_think_set': enable_thinking is defined,
    'think_level': reasoning_effort or ''"""
_CHAT = """{{ whole({'messages': go.chat, 'tools': tools or [], 'response': '', THINKING
    'system': go.chat | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n')}) }}"""
# A template with no .Messages is rendered once for each exchange, and the last time only up to its .Response.
_EXCHANGES = """{% set go.turn = {'system': '', 'prompt': '', 'response': '', THINKING} %}
{% for m in go.chat if m.role != 'tool' %}
{% if m.role != 'assistant' and (go.turn.response or m.role == 'system' and go.turn.prompt) %}
{{ whole(go.turn) }}{% set go.turn = dict(go.turn, system='', prompt='', response='') %}
{% endif %}
{% set go.turn = dict(go.turn, **{{'user': 'prompt', 'assistant': 'response'}.get(m.role, 'system'): m.content}) %}
{% endfor %}
{{ opening(go.turn) }}"""


def _infix(operator: str) -> Callable[..., str]:
    return lambda first, *others: f"({f' {operator} '.join((first, *others))})"


_FUNCTIONS: dict[str, Callable[..., str]] = {
    **{name: _infix(sign) for name, sign in {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()},
    "and": _infix("and"),
    "or": _infix("or"),
    "print": _infix("~"),
    "eq": lambda value, *others: f"({value} in [{', '.join(others)}])",
    "not": lambda value: f"(not {value})",
    "len": lambda value: f"({value} | length)",
    "index": lambda value, *keys: value + "".join(f"[{key}]" for key in keys),
    "slice": lambda value, start="", stop="": f"{value}[{start}:{stop}]",
    "printf": lambda form, *values: f"({form} | replace('%v', '%s') | format({', '.join(values)}))",
    "json": lambda value: f"json({value})",
    "toTypeScriptType": lambda value: f"typescript({value})",
    "currentDate": lambda *_: "strftime_now('%Y-%m-%d')",
    "yesterdayDate": lambda *_: "strftime_now('%Y-%m-%d', -1)",
}


def template_for(checkpoint: Checkpoint) -> str | None:
    """The model's template in Jinja, or None if it has none that can be used. It leaves BOS to the tokenizer."""
    metadata, renderer = checkpoint.metadata, checkpoint.preset.renderer
    if not renderer and metadata.get("general.architecture") == "gemma4" and store.is_manifest(checkpoint.path):
        renderer = "gemma4"
    if renderer in _FORMATS:
        name, given = _FORMATS[renderer]
        if renderer == "gemma4":
            # The large models skip reasoning with an empty block. Only E2B and E4B have per-layer inputs.
            given = {"is_large": not metadata.get("gemma4.embedding_length_per_layer_input")}
        source = Path(__file__).with_name("formats").joinpath(f"{name}.jinja").read_text(encoding="utf-8")
        return "".join(f"{{% set {key} = {value} %}}\n" for key, value in given.items()) + source
    if renderer:
        log.warning("Ollama writes the chats of %s in code (%s); they need `chat_template`", checkpoint.path, renderer)
        return None
    # This is Ollama's placeholder for a model with no chat format.
    if checkpoint.preset.go_template.strip() in ("", "{{ .Prompt }}"):
        return None
    try:
        return to_jinja(checkpoint.preset.go_template)
    except ValueError as error:
        log.warning("the TEMPLATE of %s can't be read, since %s; chats need `chat_template`", checkpoint.path, error)
        return None


def to_jinja(source: str) -> str:
    """Translate a Go template. Raises ValueError if it is malformed, or uses an unknown function or action."""
    try:
        return _to_jinja(source)
    except (LookupError, TypeError, RecursionError):
        raise ValueError("it is not well formed") from None


def _to_jinja(source: str) -> str:
    actions = " ".join(_ACTION.findall(source))
    is_chat = ".Messages" in actions
    if not is_chat and ".Response" not in actions:
        source += "{{ .Response }}"
    macros = {"whole": _Translator(source, stop_at_response=False).jinja}
    if not is_chat:
        macros["opening"] = _Translator(source, stop_at_response=True).jinja
    definitions = "".join(f"{{% macro {name}(root) %}}{body}{{% endmacro %}}\n" for name, body in macros.items())
    # Shoal looks for enable_thinking in a template's source, so it must appear only if the Go template has a switch.
    thinking = f"{_THINKING}," if re.search(r"\.(Think|IsThinkSet|ThinkLevel)\b", actions) else ""
    return _PRELUDE + definitions + (_CHAT if is_chat else _EXCHANGES).replace("THINKING", thinking)


class _Translator:
    """Translates a Go template to the body of a Jinja macro, which it leaves in `jinja`.

    Each Go variable becomes an attribute of one Jinja namespace, since Jinja forgets what a loop assigns.
    """

    def __init__(self, source: str, *, stop_at_response: bool) -> None:
        self.jinja = ""
        self._scopes: ChainMap[str, str] = ChainMap({"$": "root", ".": "root"})
        self._closers: list[str] = []
        self._words: deque[str] = deque()
        self._variable_count, self._has_stopped = 0, False
        for index, part in enumerate(_ACTION.split(source)):
            if index % 2 == 0:
                self._print(json.dumps(part, ensure_ascii=False) if part else "")
            elif not part.lstrip().startswith("/*"):
                self._words = deque(_WORD.findall(part))
                self._action()
                if stop_at_response and re.fullmatch(r"\s*\$?\.Response\s*", part):
                    self._has_stopped = True
                if self._words:
                    raise ValueError(f"it has the action {part!r:.60}")
        if self._closers:
            raise ValueError("it lacks an end")

    def _print(self, expression: str) -> None:
        if expression and not self._has_stopped:
            self.jinja += f"{{{{ {expression} }}}}"

    def _tag(self, statement: str) -> None:
        self.jinja += f"{{% {statement} %}}"

    def _store(self, value: str) -> str:
        self._variable_count += 1
        self._tag(f"set go.v{self._variable_count} = {value}")
        return f"go.v{self._variable_count}"

    def _accept(self, *words: str) -> str | None:
        return self._words.popleft() if self._words and self._words[0] in words else None

    def _action(self) -> None:
        if keyword := self._accept("if", "with", "range"):
            self._scopes = self._scopes.new_child()
            self._closers.append("endfor" if keyword == "range" else "endif")
            self._open(keyword)
        elif self._accept("else"):
            self._scopes["."] = self._scopes.parents["."]
            self._tag(f"elif {self._pipeline()}" if self._accept("if") else "else")
        elif self._accept("end"):
            self._tag(self._closers.pop())
            self._scopes = self._scopes.parents
        elif keyword := self._accept("break", "continue"):
            self._tag(keyword)
        elif names := self._declared():
            self._scopes[names[0]] = self._store(self._pipeline())
        elif len(self._words) > 1 and self._words[1] == "=":
            name, _ = self._words.popleft(), self._words.popleft()
            self._tag(f"set {self._scopes[name]} = {self._pipeline()}")
        else:
            self._print(f"show({self._pipeline()})")

    def _declared(self) -> list[str]:
        """Consume any `$a, $b :=`, and return the names."""
        count = self._words.index(":=") + 1 if ":=" in self._words else 0
        return [self._words.popleft() for _ in range(count)][::2]

    def _open(self, keyword: str) -> None:
        names, value = self._declared(), self._store(self._pipeline())
        if keyword == "range":
            is_map = f"{value} is mapping"
            self._tag(f"for item in ({value} | dictsort(true) if {is_map} else {value} or [])")
            if len(names) == 2:
                self._scopes[names.pop(0)] = self._store(f"item[0] if {is_map} else loop.index0")
            value = self._store(f"item[1] if {is_map} else item")
        else:
            self._tag(f"if {value}")
        self._scopes.update(dict.fromkeys(names, value))
        if keyword != "if":
            self._scopes["."] = value

    def _pipeline(self) -> str:
        value = self._command()
        while self._accept("|"):
            value = self._command(value)
        return value

    def _command(self, *piped: str) -> str:
        if not (name := self._accept(*_FUNCTIONS)):
            return self._operand()
        arguments = []
        while self._words and self._words[0][0] not in "|)":
            arguments.append(self._operand())
        return _FUNCTIONS[name](*arguments, *piped)

    def _operand(self) -> str:
        word = self._words.popleft()
        if word[0] in '"`':
            return json.dumps(json.loads(word, strict=False) if word[0] == '"' else word[1:-1], ensure_ascii=False)
        if re.fullmatch(r"-?\d+|true|false", word):
            return word
        if word == "(":
            value, word = self._pipeline(), self._words.popleft()
        elif re.fullmatch(r"(\$\w*|\.\w*)(\.\w+)*", word):
            value = self._scopes[word.partition(".")[0] or "."]
        else:
            raise ValueError(f"it uses {word!r:.40}")
        fields = [re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field).lower() for field in word.split(".")[1:] if field]
        return value + "".join(f"['{field}']" for field in fields)
