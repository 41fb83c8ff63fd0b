"""Small random checkpoints in every format, as fixtures."""

import shutil

import pytest

from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.formats import convert_checkpoint


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Wide enough that two ranks keep 128 x 128 blocks whole, and four ranks break them."""
    heads = {"head_dim": 128, "num_attention_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 64}
    folder = tmp_path_factory.mktemp("plain")
    return write_checkpoint(folder, layers=2, vision=True, hidden_size=128, vocab_size=389, **heads)


@pytest.fixture(scope="session")
def converted(plain, tmp_path_factory):
    """A function from a format to its checkpoint and that one's float32 twin."""
    made = {}

    def get(format):
        if format not in made:
            made[format] = convert_checkpoint(plain, tmp_path_factory.mktemp(format) / "model", format)
        return made[format]

    return get


@pytest.fixture
def scratch(plain, converted, tmp_path):
    """A function that gives a copy to damage."""
    return lambda format=None: shutil.copytree(converted(format)[0] if format else plain, tmp_path / "model")
