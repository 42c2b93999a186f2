"""The sdist, and the wheel built from it, used from outside the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.processes import ROOT, output_of


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_without_torch(tmp_path):
    output_of("-m", "build", "--no-isolation", "--outdir", tmp_path)
    (wheel,), (_,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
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
