"""The CPU's instruction set for int8 arithmetic, which decides most speed ratios. Linux only."""

import os
import platform
from pathlib import Path

# Flags of /proc/cpuinfo, fastest first.
INSTRUCTION_SET_BY_FLAG = {
    "amx_int8": "AMX",
    "avx512_vnni": "AVX-512 VNNI",
    "avx_vnni": "AVX-VNNI",
    "avx512bw": "AVX-512",
    "avx2": "AVX2",
    "i8mm": "NEON I8MM",
    "asimddp": "NEON DotProd",
    "asimd": "NEON",
}
VNNI_INSTRUCTION_SETS = ("AMX", "AVX-512 VNNI", "AVX-VNNI")
# For OpenVINO, PyTorch and OpenCV. ONNX Runtime has no such variable.
AVX2_ENVIRONMENT = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENCV_CPU_DISABLE": "AVX_VNNI,AVX512-SKX,AVX512-CLX",
}


def get_instruction_set() -> str:
    """Return the name of the fastest instruction set that the CPU has."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    for flag, name in INSTRUCTION_SET_BY_FLAG.items():
        if flag in flags:
            return name
    return platform.machine()


def limit_to_avx2() -> None:
    """Limit the libraries that this process and its children have yet to load to AVX2."""
    os.environ |= AVX2_ENVIRONMENT
