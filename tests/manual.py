"""The snippets of the manual's pages."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def snippets(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text)


def snippets_of(page, language):
    return snippets((DOCS / page).read_text(encoding="utf-8"), language)
