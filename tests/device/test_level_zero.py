"""The ctypes view of Level Zero, against Intel's header where there is one, and against a stand-in loader."""

import ctypes
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tandem.device import level_zero

INCLUDE = "#include <stddef.h>\n#include <level_zero/ze_api.h>\n"
C_TYPES = {
    "zeInit": "ze_init_flags_t",
    "zeDriverGet": "uint32_t *, ze_driver_handle_t *",
    "zeContextCreate": "ze_driver_handle_t, const ze_context_desc_t *, ze_context_handle_t *",
    "zeMemAllocHost": "ze_context_handle_t, const ze_host_mem_alloc_desc_t *, size_t, size_t, void **",
}


def compile_c(source):
    command = ["cc", "-fsyntax-only", "-Werror", "-x", "c", "-"]
    return subprocess.run(command, input=INCLUDE + source, capture_output=True, text=True)


def test_structures_constants_and_signatures_match_the_header():
    if not shutil.which("cc") or compile_c("ze_external_memmap_sysmem_ext_desc_t probe;").returncode:
        pytest.skip("no C compiler, or no level_zero/ze_api.h of version 1.14 or later on CPATH")
    claims, lines = [], []
    for name, value in vars(level_zero).items():
        if name.startswith("ZE_"):
            claims.append(f"{name} == {value}")
        elif name.startswith("ze_"):
            claims.append(f"sizeof({name}) == {ctypes.sizeof(value)}")
            for field, kind in value._fields_:
                claims.append(f"offsetof({name}, {field}) == {getattr(value, field).offset}")
                claims.append(f"sizeof((({name} *)0)->{field}) == {ctypes.sizeof(kind)}")
    for name, kinds in level_zero.SIGNATURES.items():
        lines.append(f"ze_result_t (*as_{name})({C_TYPES[name]}) = {name};")
        claims += [
            f"sizeof({c}) == {ctypes.sizeof(kind)}" for c, kind in zip(C_TYPES[name].split(","), kinds, strict=True)
        ]
    done = compile_c("\n".join([*lines, *(f'_Static_assert({claim}, "");' for claim in claims)]))
    assert done.returncode == 0, done.stderr
    assert len(claims) > 30


@pytest.mark.parametrize(
    ("code", "shift", "message"), [(0, 0, None), (0x78000003, 0, "0x78000003"), (0, 4096, "cannot import")]
)
def test_only_the_same_address_counts_as_imported(monkeypatch, code, shift, message):
    def allocate(context, description, size, alignment, out):
        mapping = level_zero.ze_external_memmap_sysmem_ext_desc_t.from_address(description._obj.pNext)
        assert (mapping.size, size) == (65536, 65536)
        out._obj.value = mapping.pSystemMemory + shift
        return code

    calls = {name: lambda *_: 0 for name in level_zero.SIGNATURES} | {"zeMemAllocHost": allocate}
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(**calls))
    if message:
        with pytest.raises(RuntimeError, match=message):
            level_zero.import_host_memory(1 << 40, 65536)
    else:
        level_zero.import_host_memory(1 << 40, 65536)
