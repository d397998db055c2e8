"""Reading the README and the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for name, code in _BLOCK.findall(page.read_text()) if name == language]


def prose(page):
    return _BLOCK.sub("", page.read_text())
