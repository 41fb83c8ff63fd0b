"""The verdicts of scripts/compile_battlemage.py. The compilation itself is a step of `run.py test`."""

import importlib

import pytest

from tests.support.shared import REPOSITORY

INFO = "execution_env:\n  grf_count: 256\n  simd_size: 16\n  spill_size: {}\n"
LISTING = "L0:\n(W)     mov (16|M0) r1 r0\n        dpas.8x8 (16|M0) r2 r2 r3 r4\n// dpas in a comment\n"


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    native, table = (importlib.import_module(f"battlemage.{name}") for name in ("native", "table"))

    def of(spill=0, listing=LISTING, decode=True, **fields):
        binary = native.read_binary(INFO.format(spill), listing)
        return list(table.Row("kernel", binaries=[(decode, binary)], **fields).faults())

    return of


def test_a_decode_kernel_must_not_spill_and_a_prefill_kernel_only_a_little(faults):
    assert faults(spill=64) == ["a decode kernel spills 64 bytes"]
    assert faults(spill=64, decode=False) == faults() == faults(spill=9999, may_spill=True) == []
    assert faults(spill=9999, decode=False) == ["a prefill kernel spills 9999 bytes"]


def test_a_matrix_kernel_must_use_the_matrix_engine(faults):
    assert faults(matrix=True) == []
    assert faults(matrix=True, listing=LISTING.replace("dpas.8x8", "mad")) == ["a matrix kernel has no dpas"]
    assert faults(matrix=True, asks_for_dpas=False) == ["a matrix kernel has no dpas"]


def test_a_barrier_must_order_global_memory(faults):
    assert faults(fences_barriers=False) == ["a barrier does not order global memory: use global_memory_barrier"]


def test_a_disassembly_in_another_form_is_an_error_and_not_a_pass(faults):
    with pytest.raises(RuntimeError, match="expected form"):
        faults(listing="")


def test_the_links_kernel_must_have_uncached_accesses_of_32_lanes_and_system_fences(faults):
    listing = LISTING + (
        "        send.ugm (32|M0) null r4 r8:2 0x0 0x08020584 {I@1,$4} // wr:4+2, rd:0; store.ugm.d32.a64.uc.uc\n"
        "(W)     send.ugm (1|M0) r4 r20 null:0 0x0 0x02101A1F {$8} // wr:1+0, rd:1; fence.ugm.evict.sysrel\n"
        "(W)     send.ugm (1|M0) r4 r20 null:0 0x0 0x02102C1F {$0} // wr:1+0, rd:1; fence.ugm.invalidate.sysacq\n"
        "        send.ugm (32|M0) r6 r29 null:0 0x0 0x08220580 {I@2,$1} // wr:4+0, rd:2; load.ugm.d32.a64.uc.uc\n"
    )
    assert faults(polls=True, listing=listing) == []
    for spoilt in (listing.replace(".uc.uc", ".ca.ca"), listing.replace("(32|", "(16|")):
        assert faults(polls=True, listing=spoilt) == ["it has no uncached load", "it has no uncached store"]
    assert faults(polls=True, listing=listing.replace("sysacq", "gpu")) == ["it has no system acquire fence"]
