"""Chooses the link that carries tensor-parallel exchanges.

Which links work, and how fast, depends on the board and the driver. So each possible link is probed, and the fastest
link that gave exact results is used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from tandem.contracts.deployment import CheckResult, DeviceInfo, LinkMeasurement, Transport, Transports
from tandem.errors import TandemError
from tandem.host.env import XCCL_SETTINGS
from tandem.host.shared_memory import shared_memory_obstacle
from tandem.placement import link_probe
from tandem.placement.link_probe import NEVER_FINISHED, LinkResult, LinkTest
from tandem.settings import EngineSettings

_OVERLAP_GAIN = 3.0
"""Prefills use the device link only if it is this many times as fast as the host link, which overlaps with compute."""
HANDOVER_MS = 0.5
"""The time to pass a decode step from one pipeline stage to the next: two copies and two wake-ups."""


class Probe(NamedTuple):
    """One test of a link, with its result."""

    test: LinkTest
    result: LinkResult


@dataclass
class LinkChoice:
    """The chosen transports, with the reason for the choice and the probes that led to it."""

    transports: Transports
    why: str
    probes: list[Probe] = field(default_factory=list)
    chosen: LinkResult | None = None
    """The probe's result for `transports.decode`, or None if that transport was not probed."""

    @property
    def checks(self) -> tuple[CheckResult, ...]:
        return tuple(result.check_result(test.subject) for test, result in self.probes)

    def step_ms(self, step_bytes: int, layers: int, link: LinkResult | None) -> float | None:
        """Predict the time of one stream's decode step: reading the weights, plus the exchanges.

        The step is tensor parallel over `link`, or a pipeline if `link` is None. Returns None if the link failed, or
        if no probe measured the cards' memory bandwidth.
        """
        rates = [rate for _, result in self.probes if (rate := result.memory_gigabytes_per_second)]
        if not rates or (link and link.error):
            return None
        weights_ms = step_bytes / max(rates) / 1e6
        link_ms = exchange_ms(link, layers) if link else HANDOVER_MS
        return round(weights_ms + link_ms, 2)

    def measurements(self, step_bytes: int, layers: int) -> tuple[LinkMeasurement, ...]:
        return tuple(
            LinkMeasurement(
                transport=test.link,
                setting=test.setting,
                in_graphs=test.graphs,
                error=result.error,
                latency_us=result.latency_us,
                gigabytes_per_second=result.gigabytes_per_second,
                step_ms=self.step_ms(step_bytes, layers, result),
            )
            for test, result in self.probes
        )


def unprobed(settings: EngineSettings, why: str) -> LinkChoice:
    """Choose a host link without a probe.

    This is for pipelines, CPU ranks and several machines. Their links do not depend on a card's driver.
    """
    if settings.nnodes > 1 or settings.link == "gloo" or shared_memory_obstacle():
        return LinkChoice(Transports(decode="gloo", host="gloo"), why)
    host: Transport = "shm-staged" if settings.link == "shm-staged" else "shm"
    decode: Transport = "shm-polling" if settings.link == "shm-polling" else host
    return LinkChoice(Transports(decode, host), why)


def choose_link(settings: EngineSettings, cards: Sequence[DeviceInfo], test: LinkTest, layers: int) -> LinkChoice:
    """Choose the link for tensor parallel on these cards, with probes of the shapes that `test` gives.

    Raises TandemError if --link names a link that does not work.
    """
    obstacle = link_probe.device_link_obstacle(cards)
    if settings.nnodes > 1:
        if settings.link == "device" and cards[0].kind != "cpu":
            why = "--link device was given, and a link between machines is not probed"
            return LinkChoice(Transports(decode="device", host="gloo", overlap=False), why)
        choice = unprobed(settings, "the ranks are on several machines")
    elif cards[0].kind == "cpu" and obstacle:
        choice = unprobed(settings, obstacle)
    else:
        choice = _Prober(settings, cards, replace(test, graphs=not settings.enforce_eager), obstacle).choose(layers)
    if settings.link not in ("auto", choice.transports.link, choice.transports.decode):
        raise TandemError(
            f"--link {settings.link} cannot be honoured: {choice.why}. Leave it out to let Tandem choose."
        )
    return choice


class _Prober:
    """Probes the links that --link allows, one after another, and keeps every result."""

    def __init__(
        self, settings: EngineSettings, cards: Sequence[DeviceInfo], test: LinkTest, device_obstacle: str | None
    ) -> None:
        self._requested = settings.link
        self._cards = cards
        self._test = test
        self._device_obstacle = device_obstacle
        self._probes: list[Probe] = []

    def choose(self, layers: int) -> LinkChoice:
        """Return the transport that --link names if it passes, or else the fastest transport that passes."""
        # Host links are probed first, because a device link that fails can leave a card unusable for a while.
        host = self._probe_host()
        polling = self._probe_polling(host)
        device = self._probe_device()
        passed = [probe for probe in (device, polling, host) if probe]
        if not passed:
            return LinkChoice(Transports(decode="gloo", host="gloo"), self._why(None), self._probes)
        requested = [probe for probe in passed if probe.test.link == self._requested]
        best = min(requested or passed, key=lambda probe: exchange_ms(probe.result, layers))
        overlap = True
        if best.test.link == "device":
            overlap = host is not None and _bandwidth(best) < _OVERLAP_GAIN * _bandwidth(host)
        transports = Transports(
            decode=best.test.link,
            host=host.test.link if host else "gloo",
            overlap=overlap,
            device_setting=best.test.setting,
            in_graphs=best.test.graphs and best.test.link in ("device", "shm-polling"),
        )
        return LinkChoice(transports, self._why(best), self._probes, best.result)

    def _probe_host(self) -> Probe | None:
        """Return the first transport that passes, of those on which the CPU waits.

        If all of them fail with graphs, the graphs are the likely cause, so they are probed again without graphs.
        """
        transports: list[Transport] = ["shm", "shm-staged", "gloo"]
        if shared_memory_obstacle() or self._requested == "gloo":
            transports = ["gloo"]
        elif self._requested == "shm-staged":
            transports = ["shm-staged", "gloo"]
        graph_modes = [True, False] if self._test.graphs else [False]
        for graphs in graph_modes:
            for transport in transports:
                if passed := self._probe(link=transport, graphs=graphs):
                    return passed
        return None

    def _probe_polling(self, host: Probe | None) -> Probe | None:
        """Probe `shm-polling`, which needs the registered shared memory of `shm`."""
        if not host or host.test.link != "shm":
            return None
        # Ranks that share a card take turns on it. A rank that polls would only keep the other rank waiting.
        own_cards = len({card.device for card in self._cards}) == len(self._cards)
        if self._requested == "shm-polling" or (own_cards and self._requested in ("auto", "host")):
            return self._probe(link="shm-polling", graphs=host.test.graphs)
        return None

    def _probe_device(self) -> Probe | None:
        """Return the device link's first setting that also works in graphs, or else its first setting that works."""
        if self._device_obstacle or self._requested not in ("auto", "device"):
            return None
        settings = list(XCCL_SETTINGS) if self._cards[0].kind == "xpu" else ["default"]
        first_eager: Probe | None = None
        for setting in settings:
            if any(test.link == "device" and result.error == NEVER_FINISHED for test, result in self._probes):
                break  # That probe may have frozen the machine. Do not risk a freeze for each setting.
            if any(test.link == "device" and result.lacks_software for test, result in self._probes):
                break  # No setting replaces a library.
            can_capture = self._test.graphs and setting != "ring"
            if first_eager and not can_capture:
                continue
            eager = self._probe(link="device", setting=setting, graphs=False)
            if not eager:
                continue
            if can_capture and (captured := self._probe(link="device", setting=setting, graphs=True)):
                return captured
            first_eager = first_eager or eager
        return first_eager

    def _probe(self, **changes: object) -> Probe | None:
        """Run the test with these fields changed, and record the probe. Returns None if the probe failed."""
        test = replace(self._test, **changes)
        probe = Probe(test, link_probe.probe_link(self._cards, test))
        self._probes.append(probe)
        return None if probe.result.error else probe

    def _why(self, best: Probe | None) -> str:
        """Explain the choice to the user: the chosen link's latency, and why each other link is not used."""
        if best:
            parts = [f"{best.test.link} takes {best.result.latency_us:.0f} us an exchange"]
        else:
            parts = ["no link passed its probe"]
        if self._device_obstacle:
            parts.append(self._device_obstacle)
        passed = {test.link for test, result in self._probes if not result.error}
        # The order is reversed so that each link keeps its first failure.
        failures = {test.link: result for test, result in reversed(self._probes) if test.link not in passed}
        for link, result in failures.items():
            parts.append(f"the {link} link failed its probe: {result.check_result(link).detail}")
        if self._requested != "auto":
            parts.append(f"--link {self._requested} was given")
        return "; ".join(parts)


def exchange_ms(link: LinkResult, layers: int) -> float:
    """Return the time of one decode step's exchanges: two for each layer, one for the embedding, and the logits."""
    assert link.latency_us is not None
    all_reduces = 2 * layers + 1
    return (all_reduces * link.latency_us + (link.gather_us or link.latency_us)) / 1000


def _bandwidth(probe: Probe) -> float:
    return probe.result.gigabytes_per_second or 0.0
