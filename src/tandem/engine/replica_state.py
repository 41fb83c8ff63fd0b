"""Names the states of a replica, and every transition between them.

The usual way is STARTING -> CHECKING -> SERVING. A fault in any state that has workers leads back to STARTING. Sleep
goes SERVING -> STOPPING -> SLEEPING -> WAKING -> CHECKING. Requests can be queued in every state, but only SERVING
plans steps for them.
"""

from enum import Enum


class ReplicaState(Enum):
    """What a replica is doing with its workers. `/status` shows the value."""

    STARTING = "starting"
    """The supervisor is starting workers, for the first time or after a fault."""
    CHECKING = "checking"
    """New workers are running their first canary."""
    SERVING = "serving"
    """The workers run requests."""
    RECHECKING = "rechecking"
    """Requests wait for a canary, because it is due or because the workers have just produced NaN or infinity."""
    STOPPING = "stopping"
    """The workers are being stopped, so that the replica can sleep."""
    SLEEPING = "sleeping"
    """There are no workers, and the cards are free."""
    WAKING = "waking"
    """The supervisor is starting workers after sleep. Unlike in STARTING, the replica counts as healthy."""
    FAILED = "failed"
    """The workers failed too often. Only a restart of the server starts them again."""

    @property
    def is_up(self) -> bool:
        """Return whether the replica has workers that passed their first canary."""
        return self in (ReplicaState.SERVING, ReplicaState.RECHECKING)

    @property
    def is_coming_up(self) -> bool:
        """Return whether the replica is starting workers, or running their first canary."""
        return self in (ReplicaState.STARTING, ReplicaState.WAKING, ReplicaState.CHECKING)

    @property
    def is_asleep(self) -> bool:
        """Return whether the replica sleeps or is going to sleep, so that a request must wake it."""
        return self in (ReplicaState.STOPPING, ReplicaState.SLEEPING)

    @property
    def uses_cards(self) -> bool:
        """Return whether worker processes exist, or are about to be started."""
        return self not in (ReplicaState.SLEEPING, ReplicaState.FAILED)

    def can_become(self, other: "ReplicaState") -> bool:
        """Return whether a replica in this state may enter `other`. Staying in a state is always allowed."""
        return other is self or (self, other) in _TRANSITIONS


_TRANSITIONS = {
    (ReplicaState.STARTING, ReplicaState.CHECKING): "every rank is ready",
    (ReplicaState.STARTING, ReplicaState.FAILED): "the workers cannot start, or have failed too often",
    (ReplicaState.CHECKING, ReplicaState.SERVING): "the canary passed",
    (ReplicaState.CHECKING, ReplicaState.STARTING): "a fault",
    (ReplicaState.SERVING, ReplicaState.RECHECKING): "the canary is due, or a step was not finite",
    (ReplicaState.SERVING, ReplicaState.STARTING): "a fault",
    (ReplicaState.SERVING, ReplicaState.STOPPING): "the idle timeout, or POST /sleep",
    (ReplicaState.RECHECKING, ReplicaState.SERVING): "the canary passed",
    (ReplicaState.RECHECKING, ReplicaState.STARTING): "a fault",
    (ReplicaState.STOPPING, ReplicaState.SLEEPING): "the workers have exited",
    (ReplicaState.STOPPING, ReplicaState.WAKING): "a request, or POST /wake_up",
    (ReplicaState.SLEEPING, ReplicaState.WAKING): "a request, or POST /wake_up",
    (ReplicaState.WAKING, ReplicaState.CHECKING): "every rank is ready",
    (ReplicaState.WAKING, ReplicaState.STOPPING): "another program has the cards' memory",
    (ReplicaState.WAKING, ReplicaState.FAILED): "the workers cannot start for any other reason",
}
"""Each transition (from, to), with the event that causes it."""
