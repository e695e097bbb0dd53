"""Names the hardware that a figure was measured on."""

import platform
from pathlib import Path


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    flags = {flag for line in lines if line.startswith("flags") for flag in line.split()}
    return name + (" with AVX-512" if "avx512f" in flags else " with AVX2" if "avx2" in flags else "")
