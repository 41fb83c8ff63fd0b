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
    context, errors = browser.new_context(viewport={"width": 1100, "height": 900}), []
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert errors == []


def send(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def attach(page, colour):
    Image.new("RGB", (96, 96), colour).save(data := io.BytesIO(), "PNG")
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": data.getvalue()})
    expect(page.locator("#attached img")).to_have_count(1)


def replica(state="serving", trouble=None):
    return {"state": state, "trouble": trouble, "kv_cache_tokens": 2560}


def status_of(**changes):
    rank = {"device": "xpu:1", "card": {"name": MARKUP, "memory_bytes": 32 << 30}, "layers": [32, 33, 63]}
    rank |= {"weight_bytes": 14 << 30, "memory_bytes": 24 << 30, "replica": 0}
    totals = {"generated_tokens": 0, "accepted_tokens": 3, "draft_tokens": 4, "cached_tokens": 1, "prompt_tokens": 5}
    status = {"ranks": [rank], "reason": MARKUP, "served_model_names": [MARKUP], "trouble": None, "totals": totals}
    status["stats"] = {"running": 2, "waiting": 1, "pages_used": 1, "pages_cached": 3, "pages_total": 10, "restarts": 2}
    status |= {"replicas": [replica()], "uptime_seconds": 600, "requests": {"running": [], "recent": []}}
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
    expect(page.locator("#curve")).to_have_attribute("points", re.compile(r"\d,1\.0( |$)"))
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


def test_only_a_server_whose_replicas_all_serve_is_green(page, scripted):
    def show(*replicas):
        status = status_of(replicas=replicas, reason="One rank.")
        status["stats"]["pages_total"] = 10 * len(replicas)
        scripted.pages["/status"] = json.dumps(status)
        page.reload()  # This is quicker than the next poll.

    def colour_of(text):
        expect(page.locator("#health")).to_have_text(text)
        return page.locator("#health").evaluate("node => getComputedStyle(node).color")

    page.goto(scripted.url)
    show(replica(), replica("rechecking"))
    green = colour_of("Healthy")
    expect(page.locator("#pool")).to_have_text("KV cache 256 of 5,120 tokens in use768 more hold earlier prompts")
    expect(page.locator("#layout")).to_have_text("2 replicas. In each: One rank.")

    show(replica(), replica("failed", MARKUP))
    colours = [green, colour_of("1 of 2 replicas down")]
    expect(page.locator("#replicas small")).to_have_text(["Replica 0: serving", f"Replica 1: failed. {MARKUP}"])
    expect(page.locator("#pool")).to_contain_text("256 of 2,560 tokens")
    for states, text in [(["sleeping"], "Asleep"), (["waking", "sleeping"], "Waking")]:
        show(*map(replica, states))
        colours.append(colour_of(text))
    assert len(set(colours)) == 4

    for other, text in [
        (replica("checking", "Restarting"), "1 of 2 replicas down"),
        (replica("checking"), "Waking"),
        (replica("stopping"), "1 of 2 replicas asleep"),
    ]:
        show(replica(), other)
        assert colour_of(text) != green


def stored_images(page):
    return page.evaluate(
        """() => new Promise(resolve => indexedDB.open("tandem").onsuccess = ({ target }) => {
            target.result.transaction("images").objectStore("images").count().onsuccess =
                event => resolve(event.target.result);
        })"""
    )


@pytest.mark.parametrize("cleared", ["duplicate", "first"])
def test_new_chat_deletes_only_its_own_tabs_images(page, scripted, cleared):
    scripted.say({"content": "red"})
    page.goto(scripted.url)
    attach(page, "red")
    send(page, "one")
    expect(page.locator(".assistant small")).to_contain_text("4 tokens")
    with page.expect_popup() as opened:  # A window that a page opens gets a copy of its storage, as a duplicate does.
        page.evaluate("void window.open(location.href)")
    duplicate = opened.value
    expect(duplicate.locator(".user img")).to_have_count(1)

    emptied, kept = (duplicate, page) if cleared == "duplicate" else (page, duplicate)
    emptied.get_by_role("button", name="New chat").click()
    assert stored_images(emptied) == 1
    kept.reload()
    expect(kept.locator(".user img")).to_have_count(1)
    kept.get_by_role("button", name="New chat").click()
    assert stored_images(kept) == 0


def test_code_is_shown_and_copied_exactly(page, scripted):
    prose = "2*3*4, 2**3**4 and (a+b)*(c)*d are in __init__.py, _a_ and *.py or src/**/*.js"
    code = "def f(*a, **k):\n\treturn '<b>&amp;\\n'  \n\n\n# é\n"
    answer = f"{prose}\n\n**Bold**: *slanted*, 很**粗**的\n\n```python\n{code}```\n"
    scripted.say({"content": answer})
    page.goto(scripted.url)
    page.evaluate("delete Navigator.prototype.clipboard")  # As on a page that comes from another machine.
    send(page, "one")
    expect(page.locator(".assistant .text p").first).to_have_text(prose)
    expect(page.locator(".assistant :is(strong, em)")).to_have_text(["Bold", "slanted", "粗"])
    for button, text in [("Copy code", code), ("Copy answer", answer)]:
        page.get_by_role("button", name=button).click()
        page.get_by_label("Message").fill("")
        page.keyboard.press("ControlOrMeta+V")
        assert page.get_by_label("Message").input_value() == text
    page.get_by_role("button", name="Raw").click()
    assert page.locator(".assistant .text").text_content() == answer


def test_a_double_click_sends_escape_stops_and_a_reload_is_no_failure(page, scripted):
    scripted.say({"content": "half"}, rest := threading.Event())
    page.goto(scripted.url)
    page.get_by_label("Message").fill("one")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".assistant .text")).to_have_text("half")
    expect(page.locator("#send")).to_have_text("Stop")
    page.keyboard.press("Escape")
    expect(page.locator(".assistant small")).to_have_text("Stopped")
    assert len(scripted.requests) == 1

    send(page, "two")
    expect(page.locator(".assistant .text")).to_have_text(["half", "half"])
    page.reload()
    expect(page.locator(".assistant small")).to_have_text(["Stopped", "Stopped by a reload"])
    assert page.locator(".error:visible").count() == 0
    rest.set()


def test_a_refused_key_is_sent_once_and_old_errors_go_away(page, scripted):
    scripted.key = "sesame"
    scripted.pages["/status"] = json.dumps(status_of(requires_key=True))
    polls = []
    page.on("request", lambda request: polls.append(request) if request.url.endswith("/status") else None)
    page.clock.install()
    page.goto(scripted.url)
    expect(page.locator("#health")).to_have_text("Enter the API key")
    page.clock.run_for(10_000)
    send(page, "one")
    expect(page.locator("#problem")).to_have_text("Enter the API key")
    assert len(polls) == 1
    page.get_by_label("API key").fill("sesame")
    expect(page.locator("#health")).to_have_text("Healthy")
    expect(page.locator("#problem")).to_be_hidden()

    for next_action in (lambda: page.get_by_label("Message").fill("two"), lambda: attach(page, "red")):
        page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"text"})
        expect(page.locator("#problem")).to_have_text("a.txt is not an image")
        next_action()
        expect(page.locator("#problem")).to_be_hidden()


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
