import gc
import logging
import os
import sys

import hypothesis
import pytest

pytest_plugins = ["tests.support.models.checkpoint_fixtures"]

# Tests run side by side and start workers of their own; a thread pool in each would oversubscribe the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Triton reads this when it is first imported, which any test may cause. Kernels then run on the CPU.
os.environ["TRITON_INTERPRET"] = "1"

# A developer's own launch settings must not reach the servers under test.
for name in [name for name in os.environ if name.startswith("VLLM_") or name in ("TANDEM_API_KEY", "API_KEY")]:
    del os.environ[name]

# Property tests draw the same examples in every run, and a busy machine cannot fail them.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


@pytest.fixture(scope="module", autouse=True)
def full_collections_between_files():
    """Keep the garbage collector's full passes out of the tests, and make one now and then after a file.

    With PyTorch and transformers loaded, a full pass stops every thread for a second or more. That is longer than
    the timeouts of some servers that run inside this process.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 10**9)
    yield
    if gc.get_count()[2] > 100:
        gc.collect()


@pytest.fixture(autouse=True)
def same_random_tensors():
    """Seed PyTorch before each test, so that a test's random tensors depend on neither the run nor the test order."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_logger():
    """Undo the log's set-up after each test. A command sets a level and adds handlers, and never removes them."""
    yield
    logger = logging.getLogger("tandem")
    logger.setLevel(logging.NOTSET)
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()


@pytest.fixture(scope="session", autouse=True)
def private_probe_cache(tmp_path_factory):
    """The start-up records that tests make are kept apart from the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANDEM_CACHE_DIR", str(tmp_path_factory.mktemp("records")))
        yield


@pytest.fixture
def open_files():
    """Room for a test that holds a thousand sockets or two."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))
