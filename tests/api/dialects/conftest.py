import pytest

from tests.support.chats.scripted_chat import ScriptedChat
from tests.support.models import write_folder
from tests.support.serving import serving

# ChatML with tools, calls, past reasoning and an effort, so that a prompt shows all that reached the template.
TEMPLATE = """
{%- if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + "\\n" }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}{{ "" if loop.first else "\\n" }}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}
{%- if reasoning_effort %}(effort: {{ reasoning_effort }}){% endif %}<|im_start|>assistant{{ "\\n" }}
{%- if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}
"""


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "agent"
    with serving(write_folder(folder, template=TEMPLATE, max_position_embeddings=8192), parallel=4) as served:
        yield served


@pytest.fixture
def model(monkeypatch):
    return ScriptedChat(monkeypatch)
