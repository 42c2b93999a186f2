"""The whole parity suite, and the check command's trials, once more on each stand-in."""

import pytest

from tests.processes import assert_suite_passes
from tests.stand_ins import STAND_IN


@pytest.mark.slow
@pytest.mark.skipif(bool(STAND_IN), reason="this process has a stand-in already")
@pytest.mark.parametrize(("kind", "more"), [("npu", []), ("gpu", ["tests/test_benchmarks.py"])])
def test_on_a_stand_in(kind, more):
    paths = "tests/parity", "tests/jaxpack/cli/test_check.py", *more
    assert_suite_passes(*paths, "-k", f"torch-{kind} or on_its_stand_in", JAXPACK_STAND_IN=kind)
