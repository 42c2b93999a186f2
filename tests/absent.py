"""jaxpack's own tests also run where torch or Flax is not installed, and skip what needs them.

So a test file that is mostly about something else imports those inside the tests that use them.
"""

import importlib.util
import re

ABSENT = [name for name in ("torch", "flax") if importlib.util.find_spec(name) is None]
_MODULES = {"torch": "torch|torchdata|accelerate|peft|sentence_transformers|trl", "flax": "flax"}


def lacked_by(failure):
    """The absent package that the text of a failure names. It may come from another process."""
    for name in ABSENT:
        if re.search(rf"No module named '({_MODULES[name]})'|This needs {name}, which", failure):
            return name
    return None
