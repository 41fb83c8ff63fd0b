"""Builds the environment of a process that holds a card.

Drivers read the environment once, so it must be ready before the process starts.

Apart from the mask and a oneAPI toolkit's settings, every value here is only a default: what the user has set wins.
"""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence

import psutil

from tandem.contracts.deployment import Deployment, DeviceInfo, Placement
from tandem.host.probe_cache import cache_folder, software_versions

ONECCL_DEFAULTS = {
    # Above these sizes oneCCL opens the other card's memory, which the driver refuses on most desktop boards.
    "CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD": str(2**32),
    "CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD": str(2**32),
    "CCL_SYCL_REDUCE_SCATTER_SIMPLE_THRESHOLD": str(2**32),
    "CCL_SYCL_ALLTOALL_TMP_BUF": "1",
    "CCL_ATL_TRANSPORT": "ofi",  # The default expects ranks that an MPI launcher started.
}
_OVER_TCP = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "CCL_KVS_IFACE": "lo"}
XCCL_SETTINGS = {
    "default": {},
    "tcp": _OVER_TCP,
    # The driver may then mirror allocations in host RAM, so this comes late. Reported graphed runs used it.
    "peers visible": _OVER_TCP | {"CCL_TOPO_P2P_ACCESS": "1"},
    # Turns off oneCCL's SYCL kernels, whose all-reduce hangs on some hosts, and with them capture in graphs.
    "ring": _OVER_TCP | {"CCL_ALLREDUCE": "ring"},
}
"""What XCCL is probed under, in turn, on top of ONECCL_DEFAULTS."""
_LINK_PREFIXES = ("CCL_", "FI_", "NCCL_", "GLOO_", "SYCL_", "UR_L0_", "ZE_", "PYTORCH_")
_HOST_THREADS = 4
"""For a rank on a card: its CPU only converts weights while loading and launches kernels."""


def worker_environment(deployment: Deployment, placement: Placement) -> dict[str, str]:
    """Return the whole environment of a rank. Call it on the machine where the rank will run."""
    neighbours = [other for other in deployment.placements if other.node == placement.node]
    local_rank, one_machine = neighbours.index(placement), deployment.settings.nnodes == 1
    environment = rank_environment(placement.card, local_rank, len(neighbours), one_machine=one_machine)
    cards = [other.card for other in neighbours]
    return with_xccl_setting(environment, deployment.transports.device_setting, placement.card, cards)


def with_xccl_setting(
    environment: dict[str, str], setting: str, card: DeviceInfo, cards: Sequence[DeviceInfo]
) -> dict[str, str]:
    environment = XCCL_SETTINGS[setting] | environment
    if setting == "peers visible":  # to Level Zero, and so to oneCCL; PyTorch still sees one card, as device 0
        masks = sorted({other.mask["ZE_AFFINITY_MASK"] for other in cards}, key=float)
        environment["ZE_AFFINITY_MASK"] = ",".join(masks)
        environment["ONEAPI_DEVICE_SELECTOR"] = f"level_zero:{masks.index(card.mask['ZE_AFFINITY_MASK'])}"
    return environment


def rank_environment(
    card: DeviceInfo, local_rank: int, local_ranks: int, *, one_machine: bool = True
) -> dict[str, str]:
    defaults = {"PYTHONUTF8": "1", "PYTHONFAULTHANDLER": "1"}
    if _can_create(triton_cache := cache_folder() / "triton"):
        defaults["TRITON_CACHE_DIR"] = str(triton_cache)
    if one_machine and sys.platform != "win32":
        loopback = "lo" if sys.platform == "linux" else "lo0"
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if card.kind == "xpu":
        defaults |= ONECCL_DEFAULTS
        # oneDNN compiles kernels for new shapes while serving. This keeps them wherever Triton's kernels are kept.
        if sys.platform == "linux" and _can_create(driver_cache := cache_folder() / "intel"):
            defaults["NEO_CACHE_DIR"] = str(driver_cache)
    if card.kind == "cuda" and sys.platform == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if card.kind == "cpu" and local_ranks > 1:
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"  # A spinning thread would starve the rank that it waits for.
    inherited = without_oneapi(os.environ) if card.kind == "xpu" else dict(os.environ)
    return masked(card.mask, defaults | inherited) | {
        "OMP_NUM_THREADS": str(rank_threads(card, local_ranks)),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_ranks),
    }


def without_oneapi(environment: Mapping[str, str]) -> dict[str, str]:
    """Triton prefers a oneAPI toolkit's SYCL to the one that PyTorch was built with, and caches the broken result.

    SYCL's own persistent cache crashes `topk` on some drivers.
    """
    kept = {name: value for name, value in environment.items() if name not in ("ONEAPI_ROOT", "SYCL_CACHE_PERSISTENT")}
    if "PATH" in kept:
        folders = kept["PATH"].split(os.pathsep)
        # A folder that holds the C++ compiler too must stay, since Triton cannot work without one.
        compilers = ("c++", "cl")
        kept["PATH"] = os.pathsep.join(
            folder
            for folder in folders
            if not shutil.which("icpx", path=folder) or any(shutil.which(name, path=folder) for name in compilers)
        )
    # A PyTorch that was built from source has no SYCL of its own, and needs the toolkit's libraries.
    if "LD_LIBRARY_PATH" in kept and "intel-sycl-rt" in software_versions():
        folders = kept["LD_LIBRARY_PATH"].split(os.pathsep)
        kept["LD_LIBRARY_PATH"] = os.pathsep.join(one for one in folders if "/oneapi/" not in one.lower())
    return kept


def masked(mask: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with one card's mask in place of the user's choice of cards."""
    result = {**environment, **mask}
    if "ZE_AFFINITY_MASK" in mask:
        result.pop("ONEAPI_DEVICE_SELECTOR", None)  # It counts among the cards that the mask leaves.
    return result


def rank_threads(card: DeviceInfo, local_ranks: int) -> int:
    """OMP_NUM_THREADS if the user set it, else this rank's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    share = max(1, _usable_cores() // local_ranks)
    return share if card.kind == "cpu" else min(share, _HOST_THREADS)


def link_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that can change how a link behaves."""
    return {name: value for name, value in sorted(environment.items()) if name.startswith(_LINK_PREFIXES)}


def _usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        with open("/sys/fs/cgroup/cpu.max", encoding="ascii") as limit:  # A container's quota: "max" when it has none.
            quota, period = map(int, limit.read().split())
    except (OSError, ValueError):
        return cores
    return min(cores, max(1, quota // period))


def _can_create(folder: os.PathLike[str]) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
