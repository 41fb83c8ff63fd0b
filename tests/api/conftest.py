import json

import pytest

from tests.support.models.tokenizer import CHAT_TEMPLATE, write_tokenizer
from tests.support.scripted import scripted_server
from tests.support.shared import MODELS, needs_shared

# Makes the tests' template as fussy as Qwen's.
FUSS = """
{%- set effort = reasoning_effort | default("xhigh") -%}
{%- if effort not in ("low", "medium", "xhigh") -%}{{ raise_exception("Unknown effort") }}{%- endif -%}
{%- if not messages | selectattr("role", "eq", "user") | list -%}{{ raise_exception("No user") }}{%- endif -%}
{%- if effort != "medium" and enable_thinking is not false -%}{{ "effort is set to " ~ effort ~ "\\n" }}{%- endif -%}
""".strip()


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(FUSS + CHAT_TEMPLATE, encoding="utf-8")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 20, "top_p": 0.95}))
    return folder


@pytest.fixture(scope="session")
def own_server(chat_folder):
    with scripted_server(chat_folder) as client:
        yield client


@pytest.fixture(scope="session")
def stock_server():
    with scripted_server(MODELS / "mini-bf16") as client:
        yield client


@pytest.fixture
def api(own_server):
    own_server.engine.reset()
    return own_server


@pytest.fixture(params=["own_server", pytest.param("stock_server", marks=needs_shared)])
def templated(request):
    """With the tests' template, and with Qwen's own."""
    client = request.getfixturevalue(request.param)
    client.engine.reset()
    return client
