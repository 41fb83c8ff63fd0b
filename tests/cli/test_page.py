"""The page at `/`, in headless Chromium."""

import io
import json
import os
import re
import shutil
import threading

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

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
    page, errors = browser.new_page(viewport={"width": 1100, "height": 680}), []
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


def test_figures_need_the_key_and_text_stays_text(page, scripted):
    rank = {"device": "xpu:1", "card": {"name": MARKUP, "memory_bytes": 32 << 30}, "layers": [32, 33, 63]}
    rank |= {"weight_bytes": 14 << 30, "memory_bytes": 24 << 30}
    totals = {"generated_tokens": 0, "accepted_tokens": 3, "draft_tokens": 4, "cached_tokens": 1, "prompt_tokens": 5}
    status = {"ranks": [rank], "reason": MARKUP, "served_model_names": [MARKUP], "trouble": None, "totals": totals}
    status["stats"] = {"running": 2, "waiting": 1, "pages_used": 1, "pages_total": 10}
    scripted.key = "sesame"
    scripted.pages["/status"] = json.dumps(status)
    scripted.say({"reasoning": MARKUP}, {"content": f"{MARKUP}\n```html\n"}, {"content": f"{MARKUP}\n```"})
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(scripted.url)
    expect(page.locator("#health")).to_have_text("Enter the API key")
    page.get_by_label("API key").fill("sesame")
    expect(page.locator("#health")).to_have_text("Healthy")
    expect(page.locator(".card")).to_have_text(f"xpu:1 24.0 GiB of 32.0 GiB{MARKUP} · layers 32–63 · weights 14.0 GiB")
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
    expect(page.locator(".error")).to_have_text("no card")
    expect(page.get_by_label("Message")).to_have_value("two")
    request = scripted.requests[1]
    assert request["chat_template_kwargs"] == {"enable_thinking": False}
    assert request["messages"][1] == {"role": "assistant", "content": "first half", "reasoning": "hm"}
    assert request["messages"][2]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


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
        if path := os.environ.get("TANDEM_TEST_SCREENSHOT"):
            page.screenshot(path=path)
