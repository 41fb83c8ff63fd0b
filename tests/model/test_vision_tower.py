import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tandem.model import vision
from tandem.model.vision import VisionTower
from tests.support.models.checkpoints import TOKEN_SIDE, image_patches, oracle, write_checkpoint
from tests.support.models.loading import load_all


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("vision"), layers=2, vision=True)


@pytest.fixture(scope="module")
def reference(folder):
    tower = oracle(folder).model.visual
    return lambda pixels: tower(*image_patches(pixels)).pooler_output


def noise(rows, columns):
    size = (rows * TOKEN_SIDE, columns * TOKEN_SIDE, 3)
    return torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(rows))


def encode(folder, pixels, tp=1, dtype=torch.float32):
    """Each rank's result, with threads for ranks."""
    checkpoint, _, ranks = load_all(folder, tp, dtype=dtype)
    barrier, addends = threading.Barrier(tp, timeout=60), [None] * tp

    def run(rank):
        def all_reduce(x):
            addends[rank] = x
            barrier.wait()
            total = sum(addends)
            barrier.wait()
            return total

        tower = VisionTower(
            checkpoint.config.vision, ranks[rank].vision, lambda x, w: x @ w.dequantize(dtype).T, all_reduce
        )
        return tower.encode(pixels)

    # The tower switches process-wide attention settings, which threads may restore out of order.
    with (
        torch.nn.attention.sdpa_kernel([*vision._FUSED, torch.nn.attention.SDPBackend.MATH]),
        ThreadPoolExecutor(tp) as pool,
    ):
        return list(pool.map(run, range(tp)))


@pytest.mark.parametrize(("rows", "columns", "tp"), [(1, 1, 1), (2, 5, 1), (7, 3, 2), (1, 4, 4)])
def test_tower_matches_transformers_on_every_rank(folder, reference, rows, columns, tp):
    pixels = noise(rows, columns)
    for result in encode(folder, pixels, tp):
        torch.testing.assert_close(result, reference(pixels), atol=1e-4, rtol=1e-4)


def test_slices_and_unfused_attention_give_the_same_result(folder, reference, monkeypatch):
    pixels = noise(3, 5)
    expected = reference(pixels)
    attend, sizes = torch.nn.functional.scaled_dot_product_attention, []

    def without_fused_kernels(query, key, value):
        if not torch.backends.cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel")
        sizes.append(query.shape[:-1].numel() * key.shape[-2])
        return attend(query, key, value)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", without_fused_kernels)
    monkeypatch.setattr(vision, "VISION_SLICE_PATCHES", 8)
    monkeypatch.setattr(vision, "MAX_SCORES", 500)
    torch.testing.assert_close(encode(folder, pixels)[0], expected, atol=1e-4, rtol=1e-4)
    assert 0 < max(sizes) <= 500


def test_float16_stays_close(folder, reference):
    [result] = encode(folder, noise(2, 2), dtype=torch.float16)
    assert result.dtype == torch.float16
    torch.testing.assert_close(result.float(), reference(noise(2, 2)), atol=0.02, rtol=0.02)
