"""Requests generated from the OpenAPI spec. TANDEM_FUZZ_EXAMPLES=300 makes it a long, unseeded run."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.scripted import user

EXAMPLES = int(os.environ.get("TANDEM_FUZZ_EXAMPLES", "0"))
# Most generated bodies fail an early check, so their fields are also tried a few at a time in a body that is sound.
SOUND_BODIES = {
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/chat/completions/batch": {"messages": [[user("Hi")]]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [user("Hi")]},
    "/v1/messages/count_tokens": {"messages": [user("Hi")]},
    "/tokenize": {"messages": [user("Hi")]},
    "/detokenize": {"tokens": [1]},
    "/v3/tokenize": {"text": "Hi"},
}


def test_the_spec_describes_every_body(api):
    spec = api.get("/openapi.json").json()
    for path, body in SOUND_BODIES.items():
        name = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        assert body.keys() <= spec["components"]["schemas"][name.rpartition("/")[2]]["properties"].keys()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("path", SOUND_BODIES if EXAMPLES else [*SOUND_BODIES][:1] + [*SOUND_BODIES][2:5])
def test_generated_requests_meet_no_server_error(api, path):
    operation = schemathesis.openapi.from_dict(api.get("/openapi.json").json())[path]["POST"]
    modes = list(schemathesis.GenerationMode) if EXAMPLES else [schemathesis.GenerationMode.POSITIVE]

    @settings(
        max_examples=EXAMPLES or 8,
        derandomize=not EXAMPLES,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    def check(case):
        fields = list(case.body.items()) if isinstance(case.body, dict) else []
        for body in [dict(fields), *(SOUND_BODIES[path] | dict(fields[at : at + 2]) for at in range(len(fields)))]:
            api.engine.reset()
            response = api.post(path, json=body)
            assert response.status_code < 500, (body, response.text)
            assert "server_error" not in response.text

    check()
