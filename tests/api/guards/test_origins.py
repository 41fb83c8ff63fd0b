"""What web pages, proxies and containers get from the server, by their `Origin` and `Host`."""

import pytest

from tests.support.scripted import scripted_server


def status(api, **headers):
    return api.get("/v1/models", headers={name.replace("_", "-"): value for name, value in headers.items()}).status_code


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"origin": "http://evil.example", "content-type": "text/plain"}, "--allowed-origins"),
        ({"host": "evil.example:8000"}, "--allowed-hosts"),
    ],
)
def test_a_foreign_page_gets_nothing_on_any_route(api, headers, flag):
    paths = api.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert ("post", "/reset_prefix_cache") in routes
    for method, path in [*routes, ("get", "/"), ("get", "/v3/models"), ("options", "/sleep"), ("get", "/unknown")]:
        refusal = api.request(method, path, headers=headers)
        assert refusal.status_code == 403 and flag in refusal.json()["error"]["message"], path


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "null"},
        {"origin": ""},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://localhost:3000", "host": "localhost", "sec_fetch_site": "same-site"},
        {"origin": "http://evil.example", "host": "evil.example", "sec_fetch_site": "same-origin"},
        {"host": "evil.example", "x_forwarded_host": "localhost", "x_forwarded_for": "127.0.0.1"},
        {"host": "localhost.evil.example"},
        {"host": "127.0.0.1.evil.example:80"},
        {"host": "evillocalhost"},
    ],
)
def test_what_only_looks_local_is_refused(api, headers):
    assert status(api, **headers) == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "LocalHost.:9000"},
        {"host": "[::1]"},
        {"host": "tandem.localhost"},
        {"host": "host.docker.internal:8000"},
        {"host": "192.168.1.5:30000"},
        {"host": "[::1]:8000", "origin": "http://[::1]:8000"},
        {"host": "192.168.1.5", "origin": "http://192.168.1.5:8080"},
        {"origin": "https://llm.example", "sec_fetch_site": "same-origin"},
        {"origin": "http://llm.example:8080", "x_forwarded_host": "llm.example:8080, inner"},
    ],
)
def test_the_own_page_containers_and_proxies_are_served(api, headers):
    assert status(api, **headers) == 200


def test_the_flags_admit_a_name_and_an_origin(chat_folder):
    with scripted_server(
        chat_folder, allowed_hosts=("LLM.example:443",), allowed_origins=("http://ui.example",)
    ) as api:
        assert status(api, host="llm.example", origin="https://llm.example") == 200
        assert status(api, origin="http://ui.example", sec_fetch_site="cross-site") == 200
        assert status(api, host="other.example") == status(api, origin="http://other.example") == 403


@pytest.mark.parametrize("settings", [{"api_keys": ("k",)}, {"host": "0.0.0.0"}, {"allowed_hosts": ("*",)}])
def test_a_server_with_a_key_or_on_the_network_takes_any_name_but_no_foreign_origin(chat_folder, settings):
    with scripted_server(chat_folder, **settings) as api:
        assert status(api, host="tandem:8000", x_api_key="k") == 200
        assert status(api, origin="http://evil.example", x_api_key="k") == 403
