"""The manual's programs and idioms pass mypy and pyright, as a user would run those."""

import json
import shutil
import sys

import pytest

from tests.docs.pages import README, ROOT, blocks
from tests.support import commands

# These are slow to read, and none of msgxfer's types comes from them.
MYPY_SETTINGS = """
[mypy]
check_untyped_defs = True
follow_imports = silent
[mypy-cupy.*,torch.*,pandas.*,pyarrow.*,scipy.*]
follow_imports = skip
ignore_missing_imports = True
"""


@pytest.fixture
def programs(tmp_path):
    shutil.copy(ROOT / "tests" / "docs" / "idioms.py", tmp_path)
    for page in (README, ROOT / "docs" / "guide.md"):
        for number, code in enumerate(blocks(page, "python")):
            (tmp_path / f"{page.stem}_{number}.py").write_text(code)
    return tmp_path


def test_mypy(programs):
    settings = programs / "mypy.ini"
    settings.write_text(MYPY_SETTINGS)
    options = "--config-file", settings, "--cache-dir", ROOT / ".mypy_cache" / "manual"
    done = commands.run("-m", "mypy", *options, programs, MYPYPATH=str(ROOT))
    assert done.returncode == 0, done.stdout + done.stderr


def test_pyright(programs):
    (programs / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    options = "--project", programs, "--pythonpath", sys.executable
    # Otherwise it asks the package index for its latest release.
    done = commands.run("-m", "pyright", *options, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")
    assert done.returncode == 0, done.stdout + done.stderr
