"""Runs a module or a script with the Triton backend on the executor.

PYTHONPATH=tests python -m ptx -m ucl_fast check
"""

import os
import runpy
import sys
from pathlib import Path

from ptx import install

install()
os.environ["UCL_FAST_BACKEND"] = "triton"
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
