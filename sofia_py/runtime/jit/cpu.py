"""The target CPU of kernels: the host, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES overrides it."""

import os

from llvmlite import binding as llvm


def _get_host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # On ARM, LLVM reads them from /proc, which a sandbox may hide.
        return ""


CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
CPU_FLAGS = os.environ.get("NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else _get_host_features())
CPU_FEATURES = {flag[1:]: flag[0] == "+" for flag in CPU_FLAGS.split(",") if flag}
TARGET_TRIPLE = llvm.get_process_triple()
HAS_FLOAT16_CONVERSION = bool(CPU_FEATURES.get("f16c"))
