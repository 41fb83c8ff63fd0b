"""Chooses what carries tensor-parallel exchanges: every link that could is probed, and the fastest exact one serves."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tandem.contracts.deployment import CheckResult, DeviceInfo, LinkMeasurement, Transport, Transports
from tandem.errors import TandemError
from tandem.host.env import XCCL_SETTINGS
from tandem.host.shared_memory import shared_memory_obstacle
from tandem.placement import link_probe
from tandem.placement.link_probe import NEVER_FINISHED, LinkResult, LinkTest
from tandem.settings import EngineSettings

_OVERLAP_GAIN = 3.0
"""The device link's prefill exchanges are not hidden, so it must be this much faster than the host's to carry them."""
HANDOVER_MS = 0.5
"""Between pipeline stages: two copies and two wake-ups."""

Probed = tuple[LinkTest, LinkResult]


@dataclass
class LinkChoice:
    transports: Transports
    why: str
    in_graphs: bool = False
    probed: list[Probed] = field(default_factory=list)
    chosen: LinkResult | None = None
    """The figures of `transports.decode`, if it was probed."""

    @property
    def link(self) -> str:
        return "device" if self.transports.decode == "device" else "host"

    @property
    def checks(self) -> tuple[CheckResult, ...]:
        return tuple(result.check_result(test.subject) for test, result in self.probed)

    def step_ms(self, step_bytes: int, layers: int, link: LinkResult | None) -> float | None:
        """One stream's decode step, from reading its weights and from its exchanges. No `link`: as a pipeline."""
        rates = [rate for _, result in self.probed if (rate := result.memory_gigabytes_per_second)]
        if not rates or (link and link.error):
            return None
        return round(step_bytes / max(rates) / 1e6 + (exchange_ms(link, layers) if link else HANDOVER_MS), 2)

    def measurements(self, step_bytes: int, layers: int) -> tuple[LinkMeasurement, ...]:
        return tuple(
            LinkMeasurement(
                test.link, test.setting, test.graphs, result.error, result.latency_us, result.gigabytes_per_second,
                self.step_ms(step_bytes, layers, result),
            )
            for test, result in self.probed
        )  # fmt: skip


def unprobed(settings: EngineSettings, why: str) -> LinkChoice:
    """For links that no driver has a hand in: those of pipelines, of CPU ranks and between machines."""
    if settings.nnodes > 1 or settings.link == "gloo" or shared_memory_obstacle():
        return LinkChoice(Transports("gloo", "gloo"), why)
    host: Transport = "shm-staged" if settings.link == "shm-staged" else "shm"
    return LinkChoice(Transports("shm-polling" if settings.link == "shm-polling" else host, host), why)


def choose_link(settings: EngineSettings, cards: Sequence[DeviceInfo], test: LinkTest, layers: int) -> LinkChoice:
    """`test` gives the shapes. Raises TandemError if --link names one that does not work."""
    obstacle = link_probe.device_link_obstacle(cards)
    if settings.nnodes > 1:
        if settings.link == "device" and cards[0].kind != "cpu":
            why = "--link device was given, and a link between machines is not probed"
            return LinkChoice(Transports("device", "gloo", overlap=False), why)
        choice = unprobed(settings, "the ranks are on several machines")
    elif cards[0].kind == "cpu" and obstacle:
        choice = unprobed(settings, obstacle)
    else:
        choice = _Prober(settings, cards, replace(test, graphs=not settings.enforce_eager), obstacle).choose(layers)
    if settings.link not in ("auto", choice.link, choice.transports.decode):
        raise TandemError(
            f"--link {settings.link} cannot be honoured: {choice.why}. Leave it out to let Tandem choose."
        )
    return choice


class _Prober:
    def __init__(
        self, settings: EngineSettings, cards: Sequence[DeviceInfo], test: LinkTest, obstacle: str | None
    ) -> None:
        self._asked = settings.link
        self._cards = cards
        self._test = test
        self._obstacle = obstacle
        self._probed: list[Probed] = []

    def choose(self, layers: int) -> LinkChoice:
        # The host's come first: a device link that fails can leave a card unusable for a while.
        host = self._host()
        polling = self._polling(host)
        device = self._device() if self._asked in ("auto", "device") and not self._obstacle else None
        rivals = [one for one in (device, polling, host) if one]
        asked = [one for one in rivals if one[0].link == self._asked]
        host_transport = host[0].link if host else "gloo"
        if not rivals:
            return LinkChoice(Transports("gloo", "gloo"), self._why("gloo", None), probed=self._probed)
        test, result = min(asked or rivals, key=lambda one: exchange_ms(one[1], layers))
        overlap = test.link != "device" or (host is not None and _rate(result) < _OVERLAP_GAIN * _rate(host[1]))
        transports = Transports(test.link, host_transport, overlap, test.setting)
        in_graphs = test.graphs and test.link in ("device", "shm-polling")
        return LinkChoice(transports, self._why(test.link, result), in_graphs, self._probed, result)

    def _host(self) -> Probed | None:
        """The first that passes; if none does in graphs, then the graphs are at fault."""
        names: list[Transport] = ["shm", "shm-staged", "gloo"]
        if shared_memory_obstacle():
            names = ["gloo"]
        elif self._asked in names:
            names = names[names.index(self._asked) :]  # type: ignore[arg-type]
        for graphs in dict.fromkeys((self._test.graphs, False)):
            for name in names:
                if passed := self._probe(link=name, graphs=graphs):
                    return passed
        return None

    def _polling(self, host: Probed | None) -> Probed | None:
        # Ranks on one card take turns on it, so one that polls only keeps the other waiting.
        useful = len({card.device for card in self._cards}) == len(self._cards) and self._asked in ("auto", "host")
        if host and host[0].link == "shm" and (useful or self._asked == "shm-polling"):
            return self._probe(link="shm-polling", graphs=host[0].graphs)
        return None

    def _device(self) -> Probed | None:
        """The first setting that also works in graphs, else the first that works."""
        eager: Probed | None = None
        for setting in XCCL_SETTINGS if self._cards[0].kind == "xpu" else ["default"]:
            if any(result.error == NEVER_FINISHED and test.link == "device" for test, result in self._probed):
                break  # the machine may have frozen, which must not happen once for each setting
            can_capture = self._test.graphs and setting != "ring"
            if (eager and not can_capture) or not (passed := self._probe(link="device", setting=setting, graphs=False)):
                continue
            eager = eager or passed
            if can_capture and (captured := self._probe(link="device", setting=setting, graphs=True)):
                return captured
        return eager

    def _probe(self, **changes: object) -> Probed | None:
        test = replace(self._test, **changes)
        self._probed.append((test, result := link_probe.probe_link(self._cards, test)))
        return None if result.error else (test, result)

    def _why(self, chosen: Transport, result: LinkResult | None) -> str:
        took = f"{chosen} takes {result.latency_us:.0f} us an exchange" if result else "no link passed its probe"
        failed = {test.link: outcome.check_result("").detail for test, outcome in self._probed[::-1] if outcome.error}
        passed = {test.link for test, outcome in self._probed if not outcome.error}
        notes = [f"the {link} link failed its probe: {detail}" for link, detail in failed.items() if link not in passed]
        if self._asked != "auto":
            notes.append(f"--link {self._asked} was given")
        return "; ".join([took, *filter(None, [self._obstacle]), *notes])


def exchange_ms(link: LinkResult, layers: int) -> float:
    """In one decode step: two all-reduces a layer, one for the embedding, and the logits."""
    assert link.latency_us is not None
    return ((2 * layers + 1) * link.latency_us + (link.gather_us or link.latency_us)) / 1000


def _rate(link: LinkResult) -> float:
    return link.gigabytes_per_second or 0.0
