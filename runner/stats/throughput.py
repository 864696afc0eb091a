"""Samples a second, and the share of a GPU's peak."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field

# NVIDIA's TFLOP/s for dense half-precision matrices, by the name that torch gives a device. The first match holds.
_PEAKS = {
    r"B200": 2250,
    r"H[12]00 NVL": 835,
    r"H100 PCIe": 756,
    r"G?H[128]00": 989,
    r"A[18]00": 312,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
    r"A10": 125,
    r"V100-SXM2": 125,
    r"V100-PCIE": 112,
    r"T4": 65,
}


def peak_flops(name: str) -> float | None:
    """None for a device that is unknown, or only a part of one."""
    found = (peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", name))
    return None if "MIG" in name else next(found, None)


@dataclass
class Throughput:
    peak: float | None = None  # FLOP/s of all ranks
    flops: dict[int, float] = field(default_factory=dict)  # for a sample, from each step on
    samples: int = 0
    steps: int = 0

    def count(self, samples: int) -> None:
        self.samples += samples
        self.steps += 1

    def row(self, step: int, seconds: float) -> dict[str, float]:
        """`seconds` are of a step."""
        if not (self.steps and seconds):
            return {}
        rate, firsts = self.samples / self.steps / seconds, list(self.flops)
        flops = self.flops[firsts[bisect_right(firsts, step) - 1]] if firsts else 0
        return {"samples_per_s": rate} | ({"mfu": rate * flops / self.peak} if flops and self.peak else {})
