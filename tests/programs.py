"""Programs that tests need and pip cannot install. `.ci/run` installs them."""

import os
import shutil

import pytest


def program(*names):
    """The path of the first of these on PATH."""
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' or '.join(names)} on PATH")
    return found
