"""Lists the set-ups worth trying, and asks the memory plan which of them fit.

Starting a server takes up to minutes, so not every combination can be tried. The search has stages instead. Each stage
varies one choice of the best set-up so far, and the choices that matter most come first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tandem.cli.flags.parser import FlagParser, Given
from tandem.cli.launch import Launch, parse_launch, spell
from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.placement.link_probe import device_link_obstacle
from tandem.placement.plan_report import plan_report
from tandem.settings import MAX_DRAFTS

Setup = dict[str, str]
"""The flags that one candidate adds to the user's, each with its value."""
Stage = Callable[[Setup], list[Setup]]
"""Takes the best set-up so far, and returns the variations of it to try."""

TP, PP, DP = SPLIT = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
DRAFT_MODEL, DRAFTS, COPIES = "--draft-model", "--num-speculative-tokens", "--max-copy-tokens"
SCREEN_HEAD, _ON = "--screen-head", "true"
QUANTIZATION, KV_CACHE = LOSSY = ("--quantization", "--kv-cache-dtype")
_SHORT_NAMES = {TP: "-tp", PP: "-pp", DP: "-dp", QUANTIZATION: "-q"}
_MOE_DEPTHS = (2, 1, 3)
"""A mixture of experts reads more experts for each draft, so shorter drafts are tried."""
_MTP_DEPTHS, _DFLASH_DEPTHS = (3, 2, 5), (7, 4)


def is_lossy(setup: Setup) -> bool:
    return any(name in setup for name in LOSSY)


def label(setup: Setup) -> str:
    """Return the set-up's flags as a user would type them, without the sizes of 1."""
    shown = {name: value for name, value in setup.items() if not (name in SPLIT and value == "1")}
    words = [word for name, value in shown.items() for word in (_SHORT_NAMES.get(name, name), value) if word != _ON]
    return " ".join(words) or "as given"


@dataclass(frozen=True)
class Fit:
    """What the memory plan says of a set-up that fits."""

    max_context: int
    weight_format: str
    has_mtp: bool
    has_experts: bool
    screens_head: bool


class Setups:
    """The choices that a launch line leaves open. A flag that the user gave stays as it is, except --draft-model."""

    def __init__(self, parser: FlagParser, launch: Launch, cards: list[DeviceInfo]) -> None:
        self._parser = parser
        self._settings = settings = launch.engine
        self._cards = cards
        self.given: Given = parser.parse(list(launch.server.launch_arguments[1:]))[0] | {"--model": settings.model}
        """The user's flags from every source, without secrets and without the draft model."""
        # --speculative-config may name a draft model too, so its other settings become flags of their own.
        self.given.pop("--speculative-config", None)
        self.given.pop(DRAFT_MODEL, None)
        for name, value in ((DRAFTS, settings.num_speculative_tokens), (COPIES, settings.max_copy_tokens)):
            if value is not None:
                self.given[name] = str(value)

    def first(self) -> list[Setup]:
        """Return the first stage: every split that uses all the cards, with tensor parallel first."""
        drafter = {DRAFT_MODEL: self._settings.draft_model} if self._settings.draft_model else {}
        count = len(self._cards)
        if count == 1 or self.given.keys() & {*SPLIT, "--layer-partition"}:
            return [drafter]
        return [
            {TP: str(tp), PP: str(count // dp // tp), DP: str(dp)} | drafter
            for dp in range(1, count + 1)
            for tp in range(count, 0, -1)
            if count % (dp * tp) == 0
        ]

    def later_stages(self, lossy: bool) -> list[Stage]:
        stages: list[Stage] = [self._drafters, self._links, self._depths, self._copies, self._screening]
        return [*stages, self._weight_formats, self._kv_formats] if lossy else stages

    def fit(self, setup: Setup) -> Fit:
        """Plan the set-up. Raises TandemError, with the planner's reason, if `serve` would refuse it."""
        launch = parse_launch(self._parser, spell(self._parser, self.given | setup), environment={})
        report = plan_report(launch.engine, self._cards, None)
        if not report["fits"]:
            raise TandemError(" ".join(report["refusals"]))
        layout: dict[str, Any] = report["layouts"][0]
        return Fit(
            layout["max_model_len"],
            report["weight_format"],
            has_mtp=any(rank["mtp"] for rank in layout["ranks"]),
            has_experts=layout["expert_bytes"] > 0,
            screens_head=any(rank["screens_head"] for rank in layout["ranks"]),
        )

    def _fit_or_none(self, setup: Setup) -> Fit | None:
        try:
            return self.fit(setup)
        except TandemError:
            return None

    def _screens_head(self, setup: Setup) -> bool:
        fit = self._fit_or_none(setup)
        return fit is not None and fit.screens_head

    def _has_mtp(self, setup: Setup) -> bool:
        fit = self._fit_or_none(setup)
        return fit is not None and fit.has_mtp

    def _drafters(self, best: Setup) -> list[Setup]:
        plain = {name: value for name, value in best.items() if name != DRAFT_MODEL}
        has_mtp = self._has_mtp(plain)
        setups = [plain] if has_mtp and DRAFT_MODEL in best else []
        if self._settings.num_speculative_tokens is None and (has_mtp or DRAFT_MODEL in best):
            setups.append(plain | {DRAFTS: "0"})
        return setups

    def _links(self, best: Setup) -> list[Setup]:
        """Links matter only under tensor parallel. gloo and shm-staged are fallbacks, which cards do not gain from."""
        tp = int(best.get(TP) or self._settings.tensor_parallel_size or 1)
        if tp == 1 or self._settings.link != "auto":
            return []
        links = ["shm", "gloo"] if self._cards[0].kind == "cpu" else ["shm-polling", "shm"]
        if device_link_obstacle(self._cards) is None:
            links.append("device")
        return [best | {"--link": link} for link in links]

    def _depths(self, best: Setup) -> list[Setup]:
        if self._settings.num_speculative_tokens is not None or DRAFTS in best:
            return []
        if DRAFT_MODEL not in best and not self._has_mtp(best):
            return []
        # A fixed depth turns copied drafts off unless they are asked for, and agents' edits gain from them.
        copies = {} if COPIES in self.given else {COPIES: str(MAX_DRAFTS)}
        return [best | {DRAFTS: str(depth)} | copies for depth in self._likely_depths(best)]

    def _likely_depths(self, setup: Setup) -> tuple[int, ...]:
        if DRAFT_MODEL in setup:
            return _DFLASH_DEPTHS
        fit = self._fit_or_none(setup)
        return _MOE_DEPTHS if fit and fit.has_experts else _MTP_DEPTHS

    def _copies(self, best: Setup) -> list[Setup]:
        """Turn copied drafts on, if the best set-up runs without them."""
        flags = self.given | best
        on_by_default = DRAFTS not in flags and (DRAFT_MODEL in best or self._has_mtp(best))
        return [] if COPIES in flags or on_by_default else [best | {COPIES: str(MAX_DRAFTS)}]

    def _screening(self, best: Setup) -> list[Setup]:
        """Turn screening on where the memory plan left it out. The CPU has no fast INT4 GEMM, so it would not gain."""
        if SCREEN_HEAD in self.given or self._cards[0].kind == "cpu":
            return []
        setup = best | {SCREEN_HEAD: _ON}
        return [setup] if self._screens_head(setup) and not self._screens_head(best) else []

    def _weight_formats(self, best: Setup) -> list[Setup]:
        fit = self._fit_or_none(best)
        if QUANTIZATION in self.given or fit is None or "int4" in fit.weight_format or "gguf" in fit.weight_format:
            return []
        return [best | {QUANTIZATION: name} for name in ("int4", "int8", "fp8") if name != fit.weight_format]

    def _kv_formats(self, best: Setup) -> list[Setup]:
        return [] if KV_CACHE in self.given else [best | {KV_CACHE: "fp8"}]
