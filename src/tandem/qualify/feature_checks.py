"""Checks of what a server builds on the text: reasoning, tools, JSON and images.

A model that lacks the skill leaves its check not run. A server that garbles the result fails it.
"""

import base64
import io
import json
import re
from typing import Any

from PIL import Image

from tandem.qualify import prompts
from tandem.qualify.reply import Call, Fault
from tandem.qualify.session import Outcome, Session

_COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (240, 220, 40)}


def _tool(name: str, description: str, properties: dict[str, str], required: str) -> dict[str, Any]:
    types = {parameter: {"type": kind} for parameter, kind in properties.items()}
    parameters = {"type": "object", "properties": types, "required": [required]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


async def reasoning(session: Session) -> Outcome:
    call = prompts.thinking(prompts.multiply(17, 23)).amended(max_tokens=2048)
    for stream in (True, False):
        reply = await session.ask(call.amended(stream=stream), optional="the switch for thinking")
        if "</think>" in reply.text or "<think>" in reply.text:
            return "FAIL", "the thinking is left in the content, tags and all"
        if not reply.reasoning.strip():
            return ("NOT RUN", "the model did not think") if stream else ("FAIL", "only a stream carries the reasoning")
        if reply.finish_reason == "length":
            return "NOT RUN", "the model was still thinking after 2,048 tokens"
        if not prompts.is_right(call, reply):
            if not session.judge.baseline.probes.get(call.name):
                return "NOT RUN", f"the model gets {call.name} wrong with or without thinking"
            raise session.failure(Fault("wrong answer", "right without thinking and wrong with it"), call, reply)
    if (await session.ask(prompts.multiply(17, 23))).reasoning.strip():
        return "FAIL", "the model thinks with enable_thinking off"
    return "PASS", "thinking comes apart from a right answer, streamed and whole, and can be turned off"


async def tools(session: Session) -> Outcome:
    offered = [
        _tool("get_weather", "Get the weather forecast for a city", {"city": "string", "days": "integer"}, "city"),
        _tool("add", "Add numbers", {"numbers": "array"}, "numbers"),
    ]
    call = prompts.chat("tool call", "What is the weather in Madrid for 3 days?", 256).amended(tools=offered)
    for stream in (True, False):
        reply = await session.ask(call.amended(stream=stream), optional="tools")
        if not reply.tool_calls:
            if re.search("<tool_call>|<function=", reply.text):
                return "FAIL", "the call is left in the content as markup"
            return ("NOT RUN", "the model called no tool") if stream else ("FAIL", "only a stream carries the call")
        made = next(iter(reply.tool_calls.values()))
        if (made["name"], _parsed(made["arguments"])) != ("get_weather", {"city": "Madrid", "days": 3}):
            raise session.failure(Fault("wrong answer", 'not get_weather(city="Madrid", days=3)'), call, reply)
        if reply.finish_reason != "tool_calls":
            return "FAIL", f"a call ended with the finish reason {reply.finish_reason!r}"
    history = [
        *call.body["messages"],
        prompts.assistant(reply.text) | {"tool_calls": [{"id": "call_1", "type": "function", "function": made}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "27"},
    ]
    if "27" not in (await session.ask(call.amended(messages=history))).text:
        return "NOT RUN", "the call was right, but the model did not quote the tool's result"
    return "PASS", "a call with typed arguments, streamed and whole, and its result used in the next turn"


async def json_output(session: Session) -> Outcome:
    schema = {
        "type": "object",
        "properties": {"capital": {"type": "string", "maxLength": 24}, "size": {"enum": ["small", "large"]}},
        "required": ["capital", "size"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "country", "schema": schema, "strict": True}}
    plain = prompts.chat("JSON", "Describe Peru as JSON.", 128).amended(response_format=form)
    for call in (plain, prompts.thinking(plain)):
        reply = await session.ask(call, optional="a JSON schema")
        if reply.finish_reason == "length" and (call is not plain or reply.text.lstrip()[:1] in ("{", "")):
            return "NOT RUN", "the model reached the token limit before it closed the object"
        if call is plain and not reply.text.lstrip().startswith("{"):
            return "NOT RUN", "the server ignores response_format"
        value = _parsed(reply.text)
        fits = isinstance(value, dict) and set(value) == {"capital", "size"} and isinstance(value["capital"], str)
        if not fits or value["size"] not in ("small", "large"):
            raise session.failure(Fault("wrong answer", "the content does not fit the schema"), call, reply)
    return "PASS", "the content fits a schema, with thinking off and on"


def _picture(colours: tuple[str, ...], size: tuple[int, int], question: str) -> Call:
    """Upright stripes of these colours."""
    image = Image.new("RGB", size)
    for index, colour in enumerate(colours):
        image.paste(_COLOURS[colour], (index * size[0] // len(colours), 0, *size))
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return prompts.chat(f"a {' and '.join(colours)} image", [prompts.user(content)], 256, "(?is)" + ".*".join(colours))


async def vision(session: Session) -> Outcome:
    """Check that the model sees images.

    Two images of one size come first, since a cache keyed on the tokens alone would confuse them.
    """
    question = "What color is this image?"
    calls = [
        _picture(("red",), (256, 256), question),
        _picture(("blue",), (256, 256), question),
        _picture(("green", "yellow"), (320, 224), "Describe this image."),
    ]
    blind = await session.ask(prompts.chat("no image", question, 8))
    for call in calls:
        reply = await session.ask(call, optional="images" if call is calls[0] else None)
        if reply.prompt_tokens and reply.prompt_tokens <= (blind.prompt_tokens or 0) + 3:
            return "NOT RUN", "the server drops images: the prompt was no longer with one"
        if not prompts.is_right(call, reply):
            if call is calls[0] and not re.search(rf"(?i)\b({'|'.join(_COLOURS)}|black|white|gr[ae]y)\b", reply.text):
                return "NOT RUN", "the model names no colour"
            raise session.failure(Fault("wrong answer", "the colours are not the image's"), call, reply)
    return "PASS", "the colours of two plain images and of a two-tone one"
