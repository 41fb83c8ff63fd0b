"""Tells a server's faults from a model's own weaknesses, by what the model did at the start."""

import secrets

import msgspec

from tandem.errors import TandemError
from tandem.qualify import prompts
from tandem.qualify.client import Endpoint
from tandem.qualify.detectors import examine
from tandem.qualify.reply import Call, Fault, Reply

# A sound server gives these too, when the model is weak.
HABITS = ("loop", "one-token answer")
WARM_UP_SECONDS = 120.0
WITNESSES = (prompts.story(7, 160), prompts.story(20, 160))


class Baseline(msgspec.Struct):
    """How the server behaved when it was first asked."""

    probes: dict[str, bool] = {}
    """Whether each known answer was right."""
    witnesses: list[int] = []
    """Which of the stories came out clean."""
    habits: list[str] = []
    """The faults that the model showed to be its own."""
    context: int = 256
    """The longest prompt, in tokens, to use as traffic."""
    slowest_first_token: float = 0.0

    @property
    def wrong_from_start(self) -> list[str]:
        return [name for name, right in self.probes.items() if not right]


class Judge:
    """Decides whether a bad reply is the server's fault, by comparing it with the model's replies at the start."""

    def __init__(self, endpoint: Endpoint, stall: float, streams: int, fixed_stall: float | None = None) -> None:
        self.endpoint = endpoint
        self.baseline = Baseline()
        self.excused = 0
        self._stall = stall
        self._streams = streams
        self._fixed_stall = fixed_stall

    @property
    def stall(self) -> float:
        """Return the seconds of silence that count as a stall.

        A request may have to wait for every other stream's prompt.
        """
        return self._fixed_stall or self._stall + 4 * max(1, self._streams) * self.baseline.slowest_first_token

    async def warm_up(self) -> None:
        """Send a first request, which gets more time and is not judged.

        The server may compile or load things for that request.
        """
        reply = await self.endpoint.send(prompts.capital("Italy"), self.stall, self._fixed_stall or WARM_UP_SECONDS)
        if reply.failure and (reply.refused or reply.status == 503 or reply.failure.kind == "unreachable"):
            raise TandemError(
                f"{self.endpoint.base} does not answer a chat request for {self.endpoint.model!r} "
                f"({reply.failure.detail}). Check the URL, --model and --api-key, and that the server is ready."
            )

    async def send(self, call: Call) -> Reply:
        return await self.endpoint.send(call, self.stall)

    async def first(self, call: Call) -> Reply:
        """Send a call alone, on a server taken to be healthy, and learn from how long it takes."""
        wait = self._fixed_stall or self.stall * (1 + len(str(call.body)) / 4000)
        reply = await self.endpoint.send(call, self.stall, wait)
        self.baseline.slowest_first_token = max(self.baseline.slowest_first_token, reply.first_token_seconds or 0.0)
        return reply

    async def calibrate(self) -> list[tuple[Call, Reply]]:
        """Ask the known answers and the stories for the first time. The replies still want a `verdict`."""
        exchanges = []
        for call in (*prompts.chat_probes(), *WITNESSES):
            reply = await self.first(call)
            exchanges.append((call, reply))
            fault = examine(call, reply)
            if reply.failure:
                break
            if call.answer:
                self.baseline.probes[call.name] = prompts.is_right(call, reply)
            elif fault is None:
                self.baseline.witnesses.append(WITNESSES.index(call))
        return exchanges

    async def verdict(self, call: Call, reply: Reply, known: bool = False) -> Fault | None:
        """Return what the server did wrong, or None. A `known` answer is one that this model has given before."""
        fault = examine(call, reply)
        if fault and fault.kind in HABITS and await self._is_habit(call, fault):
            self.excused += 1
            fault = None
        if fault is None and known and not prompts.is_right(call, reply):
            return Fault("wrong answer", f"{call.name} was right at the start and is wrong now")
        return fault

    async def _is_habit(self, call: Call, fault: Fault) -> bool:
        """Return whether the model causes this fault, and not the server.

        Such a fault repeats without the cache, while a story that was clean at the start stays clean.
        """
        if not self.baseline.witnesses:
            return False
        witness = WITNESSES[self.baseline.witnesses[0]]
        if examine(witness, await self.send(witness)):
            return False
        if fault.kind not in self.baseline.habits:
            again = examine(call, await self.send(self.endpoint.uncached(call, secrets.token_hex(16))))
            if again is None or again.kind != fault.kind:
                return False
            self.baseline.habits.append(fault.kind)
        return True
