"""What an installed jaxpack holds, and what it needs."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.processes import ROOT, output_of

WITHOUT_FLAX = """
import sys

sys.modules["flax"] = None

import jaxpack.data
import jaxpack.testing
import {library} as lib
from {arrays} import asarray

ids = asarray([[1, 3], [5, 0]])
layout = lib.plan(ids != 0)
x = 1.0 * lib.pack(ids, layout)[:, None, None]
attended = lib.segment_attention(0 * x, x, x, layout.segment_ids)
print(lib.unpack(attended[:, 0, 0], layout).tolist())
"""


@pytest.mark.parametrize(
    ("library", "arrays"), [("jaxpack", "jax.numpy"), ("torch_bridge", "torch")]
)
def test_the_array_functions_need_no_flax(library, arrays):
    program = WITHOUT_FLAX.format(library=library, arrays=arrays)
    assert output_of("-c", program) == "[[2.0, 2.0], [5.0, 0.0]]\n"


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_without_torch(tmp_path):
    output_of("-m", "build", "--no-isolation", "--outdir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    (_,) = tmp_path.glob("*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = [
        path.relative_to(ROOT).as_posix()
        for package in ("jaxpack", "torch_bridge")
        for path in (*(ROOT / package).rglob("*.py"), ROOT / package / "py.typed")
    ]
    assert shipped == set(sources)

    (tmp_path / "text").write_text("one\nand two\n")
    code = (
        "import runpy, sys; sys.modules['torch'] = None\n"
        "print(runpy.run_module('jaxpack', run_name='__main__')['__file__'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "text", "--steps", "0"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert "torch is not installed" in done.stdout and str(tmp_path) in done.stdout, done.stderr
