"""Other Python processes, for tests that need their own number of CPU devices."""

import os
import subprocess
import sys
from pathlib import Path


def python(*arguments, devices=1):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    # Compiling takes nearly all the time.
    settings["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    root = Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | settings, cwd=root)


def assert_succeed(*processes):
    try:
        assert not any(process.wait(timeout=500) for process in processes)
    finally:
        for process in processes:
            process.kill()
