"""Running code in a fresh interpreter, for what one process can do only once."""

import os
import re
import subprocess
import sys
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


def assert_suite_passes(*arguments, **environment):
    """Run pytest in a new process. Each selected test must pass, or need an absent package."""
    output = output_of("-m", "pytest", "-q", "-x", *arguments, **environment)
    outcomes = set(re.findall(r"\d+ (\w+)", output.splitlines()[-1].partition(" in ")[0]))
    if ABSENT and all(reason.startswith("needs ") for reason in _SKIPS.findall(output)):
        outcomes.discard("skipped")
    assert outcomes - {"deselected", "warning", "warnings"} == {"passed"}, output[-6000:]
