"""Runs vllm-router in front of several Tandem servers. docs/deploying.md has the steps that go with this script.

    TANDEM_API_KEY=... python deploy/router.py URL URL... [vllm-router's flags, which win over those below]

This is a script and not a command line, because vllm-router's command line cannot make clients give a key. Without that
check, any web page in a browser on this machine could add a server to the router, and then receive prompts.
"""

import os
import sys

from vllm_router.launch_router import launch_router, parse_router_args

FLAGS = [
    *("--host", "127.0.0.1", "--port", "30000", "--prometheus-host", "127.0.0.1"),
    # Requests with the same x-session-id header go to the same server, where their prefix is cached.
    *("--policy", "consistent_hash"),
    # A chat request is retried on the same server until that server's circuit breaker opens. So the breaker must open
    # before the retries run out.
    *("--retry-max-retries", "5", "--cb-failure-threshold", "2"),
    # The router does not retry Messages or Responses. They fail until a health check has found the dead server.
    *("--health-check-interval-secs", "1", "--health-failure-threshold", "2"),
    *("--worker-startup-check-interval", "1"),
]


def main(arguments: list[str]) -> None:
    key = os.environ.get("TANDEM_API_KEY", "").strip()
    if not key or not arguments or arguments[0].startswith("-"):
        sys.exit("Set TANDEM_API_KEY to the key that all the servers have, and give their URLs first.")
    settings = parse_router_args([*FLAGS, "--worker-urls", *arguments])
    settings.worker_urls = [url.rstrip("/").removesuffix("/v1") for url in settings.worker_urls]
    # The router drops a client's headers from Messages and Responses, and sends this key instead.
    settings.api_key = key
    # The router accepts a client's key if one of the servers accepts it.
    settings.api_key_validation_urls = [f"{url}/v1/models" for url in settings.worker_urls]
    launch_router(settings)


if __name__ == "__main__":
    main(sys.argv[1:])
