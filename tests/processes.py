"""Running code in a fresh interpreter, for what one process can do only once."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.absent import ABSENT

ROOT = Path(__file__).parent.parent
_SKIPS = re.compile(r"^SKIPPED .*?: (.*)", re.M)


def python(*arguments, timeout=900, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def output_of(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def outputs_of_two(module, *arguments, devices, **environment):
    """Run a job in two processes at once. Each gets its rank and a free port after `arguments`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment |= {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    def run(rank):
        return output_of("-m", module, *arguments, rank, port, **environment)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def assert_suite_passes(*arguments, **environment):
    """Run pytest in a new process. Each selected test must pass, or need an absent package."""
    output = output_of("-m", "pytest", "-q", "-x", *arguments, **environment)
    outcomes = set(re.findall(r"\d+ (\w+)", output.splitlines()[-1].partition(" in ")[0]))
    if ABSENT and all(reason.startswith("needs ") for reason in _SKIPS.findall(output)):
        outcomes.discard("skipped")
    assert outcomes - {"deselected", "warning", "warnings"} == {"passed"}, output[-6000:]
