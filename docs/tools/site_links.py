"""A MkDocs hook. The site holds only docs/, so a link out of it is shown as the file's path."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[1]


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def shown(link: re.Match[str]) -> str:
        target = (DOCS / page.file.src_uri).parent.joinpath(link[2]).resolve()
        if target.is_relative_to(DOCS) or not target.exists():  # MkDocs reports the second.
            return link[0]
        path = target.relative_to(DOCS.parent).as_posix()
        return f"`{path}`" if link[1].strip("`/") in path else f"{link[1]} (`{path}`)"

    return re.sub(r"\[([^][]+)\]\((\.\./[^)#\s]*)[^)\s]*\)", shown, markdown)
