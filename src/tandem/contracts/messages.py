"""Defines the messages between the front end and a worker.

A worker starts as `python -m tandem.worker HOST PORT RANK`. Its environment holds its card's mask and a one-time
secret. The worker connects, sends `Hello`, and receives its `Assignment`. It sends `Progress` while it starts, then
`Ready`, and then runs each `StepPlan` that it receives. The worker exits as soon as the connection closes.
"""

from msgspec import Struct

from tandem.contracts.components import Component
from tandem.contracts.deployment import CheckResult, Deployment, Transport
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.step import StepMasks, StepOutput, StepPlan, StepTime

SECRET_VARIABLE = "TANDEM_WORKER_SECRET"


class Hello(Struct, frozen=True, tag=True):
    """A worker's first message. The secret shows that this server started the worker."""

    rank: int
    secret: str


class Publish(Struct, frozen=True, tag=True):
    """A value that one rank shares with all ranks during start-up. The front end forwards it."""

    key: str
    text: str


class Assignment(Struct, frozen=True, tag=True):
    """The front end's answer to `Hello`: what the worker must load and run."""

    deployment: Deployment
    disabled: dict[Component, str] = {}
    """The components that the worker must not use, each with the reason."""


class Progress(Struct, frozen=True, tag=True):
    """A report of what a starting worker is doing. Reports are frequent, so a long silence means a hang."""

    activity: str
    done: int = 0
    total: int = 0
    under_test: Component | None = None
    """The unverified component that is running. If the worker dies or hangs now, the supervisor disables it."""


class Ready(Struct, frozen=True, tag=True):
    """A worker's report that it has started, with what it loaded, chose and measured."""

    pid: int
    weight_bytes: int
    memory_bytes: int
    """The memory allocated on the card for weights and pools."""
    reserved_bytes: int
    kernels: dict[str, str]
    """The backends that serve each operation and each kind of GEMM, as `/status` shows them."""
    graphs: int
    checks: list[CheckResult]
    arithmetic: str = ""
    """A hash of all kernel choices. Two starts can be expected to round alike only if their hashes are equal."""
    transport: Transport | None = None
    """The transport of this rank's decode exchanges. It is a fallback if the planned transport did not open."""
    weights: list[tuple[str, int]] = []
    """For each tensor that was loaded, its file (empty if it has none) and its checksum."""
    step_times: list[StepTime] = []
    """This stage's time for each shape of decode step. The list is empty on the CPU, and when nothing is drafted."""
    source_hash: str = ""
    """The hash of the worker's code. It differs from the front end's if the worker started after a `git pull`."""


class Failure(Struct, frozen=True, tag=True):
    """The error with which a worker stops."""

    message: str
    permanent: bool = False
    """True if starting again cannot help, as with a bad checkpoint or too little memory."""


ToWorker = Assignment | Publish | StepPlan | StepMasks | DiskJob
FromWorker = Hello | Publish | Progress | Ready | StepOutput | DiskResult | Failure
