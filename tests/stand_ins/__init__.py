"""Stand-ins for an Ascend NPU and a CUDA GPU, backed by the CPU.

Installing one changes torch for good, so it needs a process of its own: set `JAXPACK_STAND_IN` to
`npu` or `gpu` there.
"""

import importlib
import os

STAND_IN = os.environ.get("JAXPACK_STAND_IN")

if STAND_IN:
    importlib.import_module(f"{__name__}.{STAND_IN}").install()
