"""The page at `/`, in headless Chromium."""

import io
import json
import os
import re
import shutil
import threading
from dataclasses import asdict, replace

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tandem.api.request_log import CacheMiss, RequestFigures
from tests.support.server import serve
from tests.support.shared import MODELS, needs_shared

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1100, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


def send(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def attach(page, colour):
    Image.new("RGB", (96, 96), colour).save(data := io.BytesIO(), "PNG")
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": data.getvalue()})
    expect(page.locator("#attached img")).to_have_count(1)


def status_of(**changes):
    rank = {"device": "xpu:1", "card": {"name": MARKUP, "memory_bytes": 32 << 30}, "layers": [32, 33, 63]}
    rank |= {"weight_bytes": 14 << 30, "memory_bytes": 24 << 30}
    totals = {"generated_tokens": 0, "accepted_tokens": 3, "draft_tokens": 4, "cached_tokens": 1, "prompt_tokens": 5}
    status = {"ranks": [rank], "reason": MARKUP, "served_model_names": [MARKUP], "trouble": None, "totals": totals}
    status["stats"] = {"running": 2, "waiting": 1, "pages_used": 1, "pages_cached": 3, "pages_total": 10, "restarts": 2}
    status |= {"capacity": {"kv_cache_tokens": 2560}, "uptime_seconds": 600, "requests": {"running": [], "recent": []}}
    return status | {"vision": True} | changes


def shown(page):
    """The chat, as the messages that the model should get."""
    return page.locator("article").evaluate_all(
        """articles => articles.map(each => [each.className, each.querySelector('.text').textContent.trim(),
            each.querySelector('.thought')?.textContent ?? '', each.querySelectorAll('img').length])"""
    )


def sent(request):
    def row(message):
        parts = message["content"] if isinstance(message["content"], list) else [{"text": message["content"]}]
        return [message["role"], parts[-1]["text"], message.get("reasoning", ""), len(parts) - 1]

    return list(map(row, request["messages"]))


def test_figures_need_the_key_and_text_stays_text(page, scripted):
    status = status_of(requires_key=True)
    totals = status["totals"]
    scripted.key = "sesame"
    scripted.pages["/status"] = json.dumps(status)
    scripted.say({"reasoning": MARKUP}, {"content": f"{MARKUP}\n```html\n"}, {"content": f"{MARKUP}\n```"})
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(scripted.url)
    expect(page.locator("#health")).to_have_text("Enter the API key")
    page.get_by_label("API key").fill("sésame 日本")
    expect(page.locator("#health")).to_have_text("The API key is wrong")
    page.get_by_label("API key").fill("sesame")
    expect(page.locator("#health")).to_have_text("Healthy")
    card = f"xpu:1 24.0 GiB reserved of 32.0 GiB{MARKUP} · layers 32–63 · weights 14.0 GiB"
    expect(page.locator(".card")).to_have_text(card)
    expect(page.locator("#pool")).to_have_text("KV cache 256 of 2,560 tokens in use768 more hold earlier prompts")
    expect(page.locator("#restarts")).to_have_text("2")
    expect(page.locator("#acceptance")).to_have_text("75%")
    expect(page.locator("#hits")).to_have_text("20%")
    expect(page.locator("#requests")).to_have_text("2 / 1")

    send(page, MARKUP)
    for place in (".assistant pre", ".user .text", ".thought", "#model", "#layout"):
        expect(page.locator(place)).to_have_text(MARKUP)
    assert (page.locator("img, b").count(), page.title()) == (0, "Tandem")
    assert all(url.startswith(scripted.url) for url in asked)

    expect(page.locator("#speed")).to_have_text("0.0 tok/s")
    totals["generated_tokens"] = 1000
    scripted.pages["/status"] = json.dumps(status | {"trouble": "Rank 1 is restarting"})
    expect(page.locator("#curve")).to_have_attribute("points", re.compile(r"\d,1( |$)"))
    expect(page.locator("#health")).to_have_text("Rank 1 is restarting")


def test_answers_stream_and_can_be_stopped(page, scripted):
    scripted.say({"reasoning": "hm"}, {"content": "first half"}, rest := threading.Event(), {"content": "second"})
    page.goto(scripted.url)
    send(page, "one")
    expect(page.locator(".assistant .text")).to_have_text("first half")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    rest.set()

    scripted.events = [{"error": {"message": "no card"}}]
    page.get_by_label("Thinking").select_option("off")
    attach(page, "red")
    send(page, "two")
    expect(page.locator("#problem")).to_have_text("no card")
    expect(page.get_by_label("Message")).to_have_value("two")
    expect(page.locator("#attached img")).to_have_count(1)
    expect(page.locator(".user")).to_have_count(1)
    request = scripted.requests[1]
    assert request["chat_template_kwargs"] == {"enable_thinking": False}
    assert request["messages"][1] == {"role": "assistant", "content": "first half", "reasoning": "hm"}
    assert request["messages"][2]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_the_model_gets_what_the_chat_shows_after_stops_failures_and_a_reload(page, scripted):
    scripted.pages["/status"] = json.dumps(status_of())
    page.goto(scripted.url)
    scripted.say({"reasoning": "only a thought"}, rest := threading.Event())
    attach(page, "red")
    send(page, "one")
    expect(page.locator(".thought")).to_have_text("only a thought")
    page.get_by_role("button", name="Stop").click()

    scripted.say(rest)
    send(page, "taken back")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_label("Message")).to_have_value("taken back")

    scripted.say({"content": "half"}, b"data: {broken\n\n")
    send(page, "two")
    expect(page.locator(".assistant .error")).to_have_text("The connection to the server broke")

    scripted.say({"content": "under way"}, rest)
    send(page, "three")
    expect(page.locator(".assistant .text").last).to_have_text("under way")
    page.get_by_label("Thinking").select_option("on")
    attach(page, "blue")
    page.get_by_label("Message").fill("a draft")
    before = shown(page)
    page.reload()
    rest.set()
    expect(page.locator("article")).to_have_count(6)
    expect(page.locator("#attached img")).to_have_count(1)
    expect(page.get_by_label("Message")).to_have_value("a draft")
    assert shown(page) == before and before[:2] == [["user", "one", "", 1], ["assistant", "", "only a thought", 0]]

    scripted.say({"content": "done"})
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".assistant .text").last).to_have_text("done")
    assert sent(scripted.requests[-1]) == shown(page)[:-1]
    assert scripted.requests[-1]["messages"][0] == scripted.requests[0]["messages"][0]
    assert scripted.requests[-1]["chat_template_kwargs"] == {"enable_thinking": True}
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#health")).to_have_text("Healthy")
    assert shown(page) == []


def test_answers_are_markdown_that_runs_and_fetches_nothing(page, scripted):
    links = "[safe](https://example.org) [unsafe](javascript:alert(1)) ![picture](/picture.png)"
    scripted.say({"content": f"# Title\n\n- **bold** `code`\n\n|a|b|\n|-|-|\n|1|2|\n\n{links}\n\n<script>x</script>"})
    page.goto(scripted.url)
    send(page, "**plain**")
    answer = page.locator(".assistant .text")
    for place, text in {"h1": "Title", "li strong": "bold", "li code": "code", "td >> nth=1": "2"}.items():
        expect(answer.locator(place)).to_have_text(text)
    expect(answer.locator("a")).to_have_text(["safe", "picture"])
    expect(answer).to_contain_text("<script>x</script>")
    expect(page.locator(".user")).to_have_text("**plain**")
    assert answer.locator("img, script").count() == 0


def test_requests_are_listed_and_old_figures_are_marked_stale(page, scripted):
    done = RequestFigures("a", "/v1/messages", "stop", 3, 0.25, 1.5, 9000, 8000, 1000, 60, 800, 40, 40, 30, None)
    running = replace(done, state="prefill", first_token_seconds=None, cache_miss=CacheMiss(8123, 3, 41, "tool"))
    requests = {"running": [asdict(running)], "recent": [asdict(done)]}
    scripted.pages["/status"] = json.dumps(status_of(requests=requests))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(scripted.url)
    expect(page.locator("#recent small")).to_have_text(
        "9,000 in (8,000 cached) · 60 out · queued 0.25 s · first token 1.50 s · prefill 800 tok/s · "
        "decode 40.0 tok/s · drafts 75%"
    )
    expect(page.locator("#running")).to_contain_text(
        "diverges from the cache at token 8,123, in message 3 of 41 (tool)"
    )
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.locator("#stale")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#stale")).to_contain_text("Stale: these figures are from")
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator("#health")).to_have_text("No answer from the server")
    send(page, "Hi")
    expect(page.locator("#problem")).to_have_text("No answer from the server")
    page.unroute("**/*")
    expect(page.locator("#stale")).to_be_hidden()


@needs_shared
def test_chat_with_a_real_server(page):
    """With TANDEM_TEST_SCREENSHOT=docs/page.png, this also takes the picture for the docs."""
    with serve(MODELS / "mini-bf16", "-pp", "2", "--served-model-name", "miniature", "--seed", "1") as server:
        page.goto(server.url)
        expect(page.locator(".card")).to_have_count(2)
        attach(page, "blue")
        send(page, "What color is this image?")
        expect(page.locator(".assistant .text").last).to_contain_text("blue", ignore_case=True)
        send(page, "What is 17*23?")
        expect(page.locator(".assistant .text").last).to_contain_text("391")
        expect(page.locator(".thought").last).not_to_be_empty()
        expect(page.locator(".assistant small").last).to_contain_text("prompt tokens cached")
        for figure in ("#acceptance", "#hits"):
            expect(page.locator(figure)).to_have_text(re.compile(r"^[1-9]\d*%$"))
        expect(page.locator("#recent .request")).to_have_count(2)
        assert "Serving miniature: bfloat16 weights, drafter mtp, XML tool calls" in server.log()
        if path := os.environ.get("TANDEM_TEST_SCREENSHOT"):
            page.screenshot(path=path)
