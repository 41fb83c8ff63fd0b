import io
import socket

import pytest

from tandem.cli.main import main


def test_a_conversation_keeps_its_history_and_pipes_the_answers_alone(scripted, tmp_path, monkeypatch, capsys):
    scripted.say({"reasoning": "[red]hm"}, {"content": "こん\u2028"}, {"content": "\x1b[2J[bold]x"})
    (tmp_path / "a b.png").write_bytes(b"pixels")
    lines = ["one", "/think off", f"/image {tmp_path / 'a b.png'}", "/etc is a folder", "/clear", "three"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", scripted.url, "--system", "Be brief"]) == 0

    printed = capsys.readouterr()
    assert printed.out == "こん\u2028\ufffd[2J[bold]x\n" * 3
    assert "[red]hm" in printed.err
    assert "8 of 9 prompt tokens cached" in printed.err
    first, second, third = scripted.requests
    assert (first["model"], "chat_template_kwargs" in first) == ("scripted", False)
    assert second["chat_template_kwargs"] == {"enable_thinking": False}
    assert [message["role"] for message in second["messages"]] == ["system", "user", "assistant", "user"]
    assert second["messages"][2]["reasoning_content"] == "[red]hm"
    assert second["messages"][3]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,cGl4ZWxz"}},
        {"type": "text", "text": "/etc is a folder"},
    ]
    assert [message["content"] for message in third["messages"]] == ["Be brief", "three"]


def test_a_key_is_asked_for_and_sent(scripted, capsys):
    scripted.key = "sesame"
    scripted.say({"content": "in"})
    assert main(["chat", scripted.url, "-q", "hi"]) == 1
    assert "--api-key" in capsys.readouterr().err
    assert main(["chat", f"{scripted.url}/v1/", "-q", "hi", "--api-key", "sesame"]) == 0
    assert capsys.readouterr().out == "in\n"


@pytest.mark.parametrize(
    ("ending", "message"), [([], "ended before"), ([{"error": {"message": "no card"}}], "no card")]
)
def test_a_broken_stream_is_an_error(scripted, capsys, ending, message):
    scripted.say({"content": "half"}, finish=None)
    scripted.events += ending
    assert main(["chat", scripted.url, "-q", "hi"]) == 1
    assert message in capsys.readouterr().err


def test_no_server_and_a_wrong_url_are_told_apart(scripted, capsys):
    with socket.socket() as unopened:
        unopened.bind(("127.0.0.1", 0))
        assert main(["chat", f"127.0.0.1:{unopened.getsockname()[1]}", "-q", "hi"]) == 1
    assert "Is the server running?" in capsys.readouterr().err
    assert main(["chat", f"{scripted.url}/elsewhere", "-q", "hi"]) == 1
    assert "Check the URL" in capsys.readouterr().err
