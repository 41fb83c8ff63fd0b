"""What the disk cache's tests do to an engine with simulated workers."""

from tests.support.simulated.engine import ask, workers
from tests.support.simulated.scheduler import expected, produced, request
from tests.support.waiting import until


def cached(engine, prompt, **fields):
    """Check the answer to a prompt, and return how many of the prompt's tokens were cached."""
    asked = request(prompt, 4, boundaries=(len(prompt) - 2,), **fields)
    (updates,) = ask(engine, asked)
    assert produced(updates) == expected(asked)
    return updates[-1].cached_tokens


def disk(engine):
    return engine.status()["disk_cache"]


def written(engine):
    until(lambda: not disk(engine)["writing"])


def restart(engine):
    restarts = engine.stats().restarts
    workers(engine)[0].kill()
    until(lambda: engine.stats().restarts > restarts)


def entry_files(folder):
    """Return the files of the durable and the unverified entries."""
    return [*folder.rglob("*.kv.*"), *folder.rglob("*.state.*")]
