"""A server's life under Wine, as a pipeline and as tensor parallel. Run it through `scripts/wine/run FOLDER serve`.

This runs on Linux, as the user at the terminal and as the clients. It needs only the standard library.
"""

import argparse
import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

SHARED = Path(__file__).resolve().parents[3] / "shared"
RUN_PY = ("wine64", r"C:\python\python.exe", r"tandem\run.py")
POLICIES = {"pipeline": "PIPELINE_PARALLEL", "tensor": "TENSOR_PARALLEL"}
STREAMED_TOKENS = 200
PATIENCE_SECONDS = 600


def check(holds: object, claim: str) -> None:
    print(f"{'pass' if holds else 'FAIL'}  {claim}", flush=True)
    if not holds:
        sys.exit(1)


class Server:
    """In a terminal of its own, which Wine turns into a Windows console."""

    def __init__(self, home: Path, *arguments: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = free.getsockname()
        self.url = "http://{}:{}".format(*self.address)
        self._terminal, console = pty.openpty()
        termios.tcsetwinsize(console, (50, 500))
        self.process = subprocess.Popen(
            [*RUN_PY, *arguments, "--rest_port", str(self.address[1])],
            cwd=home,
            stdin=console,
            stdout=console,
            stderr=console,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(console)
        self._shown = b""
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._terminal, 65536):
                self._shown += data

    def log(self) -> str:
        text = re.sub(r"\x1b\[(\d*)C", lambda move: " " * int(move[1] or 1), self._shown.decode(errors="replace"))
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", text)

    def press_ctrl_c(self) -> None:
        os.write(self._terminal, b"\x03")

    def wait_for(self, text: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while text not in self.log():
            if self.process.poll() is not None or time.monotonic() > deadline:
                check(False, f"the server says {text!r}")
            time.sleep(0.1)

    def open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE_SECONDS)

    def status(self) -> dict[str, Any]:
        with self.open("/status") as response:
            return json.load(response)

    def stream(self, at_first_token: Callable[[], object] = lambda: None) -> list[int]:
        body = {"prompt": "Once upon a time", "max_tokens": STREAMED_TOKENS, "temperature": 0, "ignore_eos": True}
        tokens: list[int] = []
        with self.open("/v3/completions", body | {"stream": True, "return_token_ids": True}) as response:
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                more = [token for choice in event.get("choices", []) for token in choice.get("token_ids") or []]
                if more and not tokens:
                    at_first_token()
                tokens += more
        return tokens


@contextlib.contextmanager
def served(home: Path, model: Path, policy: str) -> Iterator[Server]:
    """OVMS's two steps: the settings are saved in the model's folder, and a second line serves it."""
    folder = home / "my models" / model.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in filter(Path.is_file, model.iterdir()):
        shutil.copyfile(file, folder / file.name)
    line = ("ovms", "--model_path", rf"C:\users\{home.name}\my models\{model.name}")
    settings = ("--task", "text_generation", "--target_device", "HETERO:CPU,CPU", "--model_distribution_policy", policy)
    saved = subprocess.run([*RUN_PY, *line, "--configure", *settings], cwd=home, stdin=subprocess.DEVNULL)
    check(saved.returncode == 0, "ovms --configure saves the settings")
    server = Server(home, *line, "--model_name", "model", "--shutdown-timeout", str(PATIENCE_SECONDS))
    try:
        server.wait_for("Ready at")
        yield server
    except BaseException:
        print(server.log()[-8000:], file=sys.stderr)
        server.process.kill()
        raise


def abuse_the_port(server: Server) -> None:
    for turn in range(1000):
        with socket.create_connection(server.address, PATIENCE_SECONDS) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.sendall(b"GET /ping HTTP/1.1\r\n" if turn % 2 else b"")
    check(server.open("/health").status == 200, "the port is open after 1,000 reset connections")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(server.address, PATIENCE_SECONDS)) for _ in range(600)]
        for client in clients:
            client.sendall(b"GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\n")
        check(all(client.recv(4096).startswith(b"HTTP/1.1 200") for client in clients), "600 open ones are answered")


def kill_a_worker(server: Server, expected: list[int]) -> None:
    worker = server.status()["ranks"][1]["pid"]
    kill = ("wine64", "taskkill", "/F", "/PID", str(worker))
    tokens = server.stream(lambda: subprocess.run(kill, stdin=subprocess.DEVNULL, capture_output=True, check=True))
    check(server.status()["restarts"] == 1, "a worker that is killed during a stream is replaced")
    check(tokens == expected, "the stream goes on, with the same tokens")


def drain(server: Server, expected: list[int]) -> None:
    running = []

    def interrupt() -> None:
        server.press_ctrl_c()
        server.wait_for("Stopping")
        running.append(server.status()["stats"]["running"])

    check(server.stream(interrupt) == expected and running == [1], "Ctrl-C lets a running request finish")
    check(server.process.wait(PATIENCE_SECONDS) == 0, "the server then exits with 0")
    check("Traceback" not in server.log(), "its log has no traceback")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/wine/run FOLDER serve", description=__doc__)
    parser.add_argument("home", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--layout", choices=POLICIES, help="Only this one")
    parser.add_argument("--model", type=Path, default=SHARED / "models/mini-int8-ov", help="A checkpoint's folder")
    parser.add_argument("--answers", type=Path, default=SHARED / "conformance.py", help="Checks its known answers")
    options = parser.parse_args()
    if not options.model.is_dir():
        parser.error(f"There is no model in {options.model}. Name one with --model.")
    for layout in [options.layout] if options.layout else POLICIES:
        with served(options.home, options.model, POLICIES[layout]) as server:
            status = server.status()
            print(f"{status['versions']['system']}: {status['reason']}")
            check(status["reason"].lower().startswith(layout) and len(status["ranks"]) == 2, f"{layout} parallel")
            check(str(status["transport"]).startswith("shm"), "over shared memory")
            if options.answers.is_file():
                known = [sys.executable, options.answers, f"{server.url}/v1", "--groups", "text,tools"]
                check(subprocess.call(known) == 0, "the known answers")
            else:
                print(f"skip  the known answers: there is no {options.answers}")
            expected = server.stream()
            check(len(expected) == STREAMED_TOKENS, "a stream")
            abuse_the_port(server)
            kill_a_worker(server, expected)
            drain(server, expected)


if __name__ == "__main__":
    main()
