"""The optional folder beside the checkout that holds trained miniature checkpoints and their known answers."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("TANDEM_TEST_SHARED") or REPOSITORY.parent / "shared")
MODELS = SHARED / "models"

needs_shared = pytest.mark.skipif(
    not (MODELS / "cases.json").is_file(), reason="the trained miniatures (../shared/models) are not here"
)
