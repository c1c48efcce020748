"""NVIDIA cards: what the one in use can do, and whether there is one that torch cannot use."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

# Dense half-precision TFLOP/s with fp32 sums, from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H200|H[18]00": 989,
    "A[18]00": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A40": 150,
    "A10": 125,
    "RTX A6000": 155,
    "RTX 5090$": 209,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "T4": 65,
}
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CONTROLLER = "0x03"
_OLDEST_CARD_OF_CUDA_13 = (7, 5)  # As a compute capability.


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int | None = None  # In bytes.

    @property
    def peak_flops(self) -> float | None:
        if "MIG" in self.name:  # A slice of a card.
            return None
        peaks = (peak for pattern, peak in _PEAKS.items() if re.search(rf"\b(?:{pattern})\b", self.name))
        return next((peak * 1e12 for peak in peaks), None)


def find_card() -> Card | None:
    if not torch.cuda.is_available():
        return None
    number = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    memory = torch.cuda.get_device_properties(number).total_memory
    return Card(torch.cuda.get_device_name(number), torch.cuda.get_device_capability(number), memory)


def why_unusable(card: Card | None) -> str | None:
    """Return the cause and the cure, if this machine has an NVIDIA card on which torch cannot run."""
    if card:
        if _has_kernels_for(card):
            return None
        cuda = "12.6" if card.capability < _OLDEST_CARD_OF_CUDA_13 else "13"
        return f"This build of torch has no kernels for the {card.name}. Install one for CUDA {cuda} (see pytorch.org)"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return None  # The cards are hidden on purpose.
    driver = _driver()
    if not driver and not _is_on_the_bus():
        return None
    if torch.version.cuda is None:
        cure = "this build of torch is for CPUs. Install one with CUDA (see pytorch.org)"
    elif not driver:
        cure = "no driver answers. See that `nvidia-smi` works; a container needs `--gpus all`"
    else:
        cure = (
            f"torch, built for CUDA {torch.version.cuda}, cannot use it with driver {driver} (CUDA 12 needs 525, "
            "and 13 needs 580). Update the driver, or install a torch for an older CUDA (see pytorch.org)"
        )
        if chosen := os.environ.get("CUDA_VISIBLE_DEVICES"):
            cure += f". Also check that CUDA_VISIBLE_DEVICES={chosen} names a card"
    return f"This machine has an NVIDIA GPU, but {cure}"


def _has_kernels_for(card: Card) -> bool:
    """Tell whether torch was built for this card. A build that lists no architectures is trusted."""
    built_for = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    generation, _ = card.capability
    # Machine code (sm) serves the later cards of its own generation, and PTX (compute) all later cards.
    return not built_for or any(
        kind == "compute" or int(major) == generation
        for kind, major, minor in built_for
        if (int(major), int(minor)) <= card.capability
    )


def _driver() -> str | None:
    """Return the driver's version, if it has a card."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return done.stdout.strip().partition("\n")[0] if done.returncode == 0 else None


def _is_on_the_bus() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CONTROLLER)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
