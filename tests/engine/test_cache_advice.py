import re

from tandem.engine import core
from tandem.engine.cache_advice import recomputation_warning
from tandem.scheduler import conversations
from tests.support.simulated.engine import assert_right, deployment
from tests.support.simulated.scheduler import request, text


def test_the_log_says_once_that_history_is_computed_again(start, monkeypatch, caplog):
    monkeypatch.setattr(conversations, "_MIN_TOKENS", 100)
    monkeypatch.setattr(core, "WARN_AT_TOKENS", 300)
    engine, histories = start(stages=1, pools={"pages": 10, "max_model_len": 576}), [text(400, 1), text(400, 2)]
    for turn in range(3):
        for history in histories:
            assert_right(engine, request(history + text(20, 3) * turn))
        assert caplog.text.count("--host-cache-gb") == min(turn, 1)


def test_the_advised_size_follows_the_conversations_and_exceeds_the_present_one():
    def advised(active_tokens, **settings):
        """A token takes 128 bytes here, and a quarter of the host cache goes to snapshots."""
        warning = recomputation_warning(deployment(stages=1, **settings), 50_000, active_tokens)
        return int(re.search(r"--host-cache-gb (\d+)", warning)[1])

    assert advised(2**30 // 128 * 12) == 20
    assert advised(1000, host_cache_gb=16) == 20
