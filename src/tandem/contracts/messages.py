"""What the front end and a worker say to each other.

A worker starts as `python -m tandem.worker HOST PORT RANK` with its card's mask and a one-time secret in
its environment. It connects, says Hello, gets its Assignment, reports Progress until Ready, and then takes StepPlans.
It exits as soon as the connection closes.
"""

from msgspec import Struct

from tandem.contracts.components import Component
from tandem.contracts.deployment import CheckResult, Deployment, Transport
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.step import StepMasks, StepOutput, StepPlan

SECRET_VARIABLE = "TANDEM_WORKER_SECRET"


class Hello(Struct, frozen=True, tag=True):
    rank: int
    secret: str


class Publish(Struct, frozen=True, tag=True):
    """From one rank to all, through the front end, while they start."""

    key: str
    text: str


class Assignment(Struct, frozen=True, tag=True):
    deployment: Deployment
    disabled: dict[Component, str] = {}
    """The components that the worker must not use, each with the reason."""


class Progress(Struct, frozen=True, tag=True):
    """Sent at every piece of start-up work, so a long silence means a hang."""

    activity: str
    done: int = 0
    total: int = 0
    under_test: Component | None = None
    """The unverified component that is running. If the worker dies or hangs now, the supervisor disables it."""


class Ready(Struct, frozen=True, tag=True):
    pid: int
    weight_bytes: int
    memory_bytes: int
    """Allocated on the card for weights and pools."""
    reserved_bytes: int
    kernels: dict[str, str]
    graphs: int
    checks: list[CheckResult]
    arithmetic: str = ""
    """Equal at two starts only if every matrix got the same kernel, so that results are the same to the last bit."""
    transport: Transport | None = None
    """What carries this rank's decode exchanges. It differs from the deployment's if that did not open."""
    weights: list[tuple[str, int]] = []
    """For each tensor that was loaded, its file (empty if it has none) and its checksum."""
    step_seconds: list[tuple[int, int, float]] = []
    """(sequences, drafts, seconds): this stage's time for a full decode step at a short context. Empty on the CPU."""


class Failure(Struct, frozen=True, tag=True):
    """A worker's error output."""

    message: str
    permanent: bool = False
    """Starting again cannot help: a bad checkpoint, too little memory."""


ToWorker = Assignment | Publish | StepPlan | StepMasks | DiskJob
FromWorker = Hello | Publish | Progress | Ready | StepOutput | DiskResult | Failure
