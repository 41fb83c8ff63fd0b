"""Pages that move to host memory, where all layers share one row, and from there back to the card or to the disk."""

import pytest
import torch

from tandem.contracts.disk_cache import DiskJob, entry_file
from tandem.contracts.step import CacheCopy, CopyKind
from tandem.worker.disk_transfer import DiskTransfer, Pools
from tests.support.models.checkpoints import write_checkpoint
from tests.support.rig import Rig


@pytest.fixture(params=["auto", "fp8"])
def rig(tmp_path, request):
    """The pages hold random bytes. Page 1 has been copied to page 2 of host memory."""
    rig = Rig(write_checkpoint(tmp_path), host_cache_gb=0.01, kv_cache_dtype=request.param)
    with torch.inference_mode():
        for pool in rig.rank.state.pages.values():
            pool.view(torch.uint8).random_()
    rig.step(cache_copies=[CacheCopy(CopyKind.PAGE_TO_HOST, 1, 2)])
    return rig


def copies_of_page_one(rig):
    """Return, for each layer, the pages that equal page 1."""
    pools = [pool.view(torch.uint8) for pool in rig.rank.state.pages.values()]
    assert len(pools) > 1
    return {tuple(index for index, page in enumerate(pool) if torch.equal(page, pool[1])) for pool in pools}


def test_a_page_comes_back_from_host_memory_into_every_layer(rig):
    rig.step(cache_copies=[CacheCopy(CopyKind.PAGE_FROM_HOST, 2, 5)])
    assert copies_of_page_one(rig) == {(1, 5)}


def test_a_page_that_is_written_from_host_memory_is_read_into_every_layer(rig, tmp_path):
    rank = rig.rank
    on_card, on_host = Pools(list(rank.state.pages.values()), []), Pools([rank.cache_transfer.host_pages], [])
    disk = DiskTransfer(on_card, on_host, 0, rank.accelerator)
    assert disk.begin(DiskJob(True, str(tmp_path), [], [], host_pages=[("page", 2)]))().failed == {}
    entry_file(tmp_path, "page", 0, temporary=True).replace(entry_file(tmp_path, "page", 0))
    assert disk.begin(DiskJob(False, str(tmp_path), [], [("page", 4)]))().failed == {}
    assert copies_of_page_one(rig) == {(1, 4)}


def test_a_rank_without_attention_layers_has_nothing_to_copy(tmp_path):
    rig = Rig(write_checkpoint(tmp_path, layers=1, mtp=False), host_cache_gb=0.01)
    assert not rig.rank.state.pages
    kinds = (CopyKind.PAGE_TO_HOST, CopyKind.PAGE_FROM_HOST)
    assert rig.step(cache_copies=[CacheCopy(kind, 1, 1) for kind in kinds]) == []
