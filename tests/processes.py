"""Running code in a fresh interpreter, for what one process can do only once."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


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


def assert_suite_passes(*arguments, **environment):
    """Run pytest in a new process. Every test that it selects must pass: none may be skipped."""
    output = output_of("-m", "pytest", "-q", "-x", *arguments, **environment)
    outcomes = set(re.findall(r"\d+ (\w+)", output.splitlines()[-1].partition(" in ")[0]))
    assert outcomes - {"deselected", "warning", "warnings"} == {"passed"}, output[-6000:]
