"""The manual: its examples run, its links lead somewhere, and its reference builds."""

import re

import jax
import pytest

from tests.absent import lacked_by
from tests.processes import ROOT, output_of
from tests.test_public_api import MODULES, public_names

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HEAVY = {"jax.md", "micro_batches.md", "packed.md", "prefixes.md"}
MODELS = {"keras", "keras_hub", "tunix"}
"""`make test-models` installs these, and runs the examples that need them."""


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.heavy] if page.name in HEAVY else [])
        for page in filter(examples, PAGES)
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    lacked = None
    for number, code in enumerate(examples(page), start=1):
        try:
            # tunix and Keras rely on rank promotion.
            with jax.numpy_rank_promotion("allow" if page.name == "trainers.md" else "raise"):
                exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)
        except ImportError as error:
            of_models = error.name if error.name in MODELS else None
            if not (lacked := of_models or lacked_by(str(error))):
                raise
        except NameError:
            # It builds on an example that could not run.
            if not lacked:
                raise
    if lacked:
        pytest.skip(f"needs {lacked} for some examples; the others ran")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.slow
def test_the_reference_has_every_public_name(tmp_path):
    output_of("-m", "pdoc", "--docformat", "google", "--output-directory", tmp_path, *MODULES)
    for module, name, _ in public_names():
        assert f'id="{name}"' in (tmp_path / f"{module.replace('.', '/')}.html").read_text("utf-8")
