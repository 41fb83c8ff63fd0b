"""Every use of `torch.xpu`, held to the installed PyTorch's own signatures. A CPU build has them all."""

import ast
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import tandem
from tandem.contracts.components import TRITON
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.kernels.backends import backend_loaders
from tandem.probes import list_devices

SOURCES = sorted(Path(tandem.__file__).parent.rglob("*.py"))
DEVICE_MODULE = re.compile(r"torch\.xpu|(.+\.)?module")
"""`Accelerator.module` is `torch.xpu` on an Intel card."""


def device_module_calls():
    for source in SOURCES:
        text = source.read_text(encoding="utf-8")
        if "torch.xpu" not in text and "ccelerator" not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            is_method_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            if is_method_call and DEVICE_MODULE.fullmatch(ast.unparse(node.func.value)):
                yield pytest.param(node, id=f"{source.stem}: {node.func.attr}")


@pytest.mark.parametrize("call", list(device_module_calls()))
def test_the_call_fits_its_real_signature(call):
    target = getattr(torch.xpu, call.func.attr)
    arguments, keywords = list(call.args), {keyword.arg: None for keyword in call.keywords}
    if inspect.isclass(target):
        target, arguments = target.__new__, [target, *arguments]
    inspect.signature(target).bind(*arguments, **keywords)


@pytest.fixture
def xpu(monkeypatch):
    """`torch.xpu` with nothing behind it, and one list of all its calls in order."""
    fake = mock.create_autospec(torch.xpu)
    fake.stream.return_value = mock.MagicMock()
    graph = mock.create_autospec(torch.xpu.XPUGraph, instance=True)
    fake.attach_mock(mock.Mock(return_value=graph), "XPUGraph")
    fake.attach_mock(mock.Mock(), "Stream")
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text(encoding="utf-8")
    declared = re.search(r"^class _XpuDeviceProperties:\n((?: .*\n)+)", stubs, re.MULTILINE)[1]
    properties = mock.Mock(spec_set=re.findall(r"(\w+):", declared), device_id=0xE223, gpu_subslice_count=32)
    fake.get_device_properties.return_value = properties
    monkeypatch.setattr(torch, "xpu", fake)
    return fake


def test_only_properties_that_pytorch_declares_are_read(xpu):
    assert list_devices.describe_xpu(0)["memory_bytes"] is xpu.get_device_properties.return_value.total_memory
    xpu.mem_get_info.assert_not_called()
    pytest.importorskip("triton")
    triton, *_ = backend_loaders("xpu", fp8_activations=True, planned_bytes=0)[TRITON]()
    ops, gemms = triton.ops, triton.gemms
    assert ops["decode_attention"].args[0].num_sms == 32
    assert not any("fp8 activations" in gemm.name for gemm in gemms)


def test_a_graph_is_instantiated_anew_every_thousand_replays_once_the_card_is_idle(xpu):
    graph, segment, events = GraphCapturer(Accelerator("xpu")).capture(lambda: None), xpu.XPUGraph.return_value, []
    xpu.XPUGraph.assert_called_with(keep_graph=True)
    segment.capture_begin.assert_called_once_with(pool=xpu.graph_pool_handle.return_value)
    for name, call in (("wait", xpu.synchronize), ("instantiate", segment.instantiate), ("replay", segment.replay)):
        call.side_effect = lambda name=name: events.append(name)
    for _ in range(2000):
        graph.replay()
    assert events == ["wait", "instantiate", *["replay"] * 1000] * 2


def test_the_collective_backend_is_the_one_that_pytorch_pairs_with_xpu(xpu):
    assert Accelerator("xpu").collective_backend == torch.distributed.Backend.default_device_backend_map["xpu"]
