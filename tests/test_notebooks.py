import nbformat
import pytest
from nbclient import NotebookClient

from tests.processes import ROOT

pytestmark = pytest.mark.slow


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_small_outputs(path):
    stored = nbformat.read(path, 4)
    fresh = nbformat.read(path, 4)
    NotebookClient(fresh, timeout=900).execute()
    assert plots(stored) == plots(fresh) > 0
    assert path.stat().st_size < 200_000
    assert not [output for output in outputs(stored) if output.get("name") == "stderr"]
