"""The manual's pages and code blocks. CONTRIBUTING.md says which blocks are run."""

import re
import shlex
from pathlib import Path
from string import Template

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


def blocks(page, *languages):
    """Each fenced block's language and text, in order."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)
    return [(language, text) for language, text in found if language in languages]


def lines_of(text):
    lines = text.replace("\\\n", "").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


def commands(page, *languages):
    return [line for _, text in blocks(page, *languages) for line in lines_of(text)]


def words_of(command, **variables):
    return [Template(it).safe_substitute(variables) for it in shlex.split(command, comments=True)]


def quoted(page, start, **variables):
    """The words that follow `trtfleet` in the page's one `shell` command that starts so."""
    (command,) = (it for it in commands(DOCS / page, "shell") if it.startswith(f"trtfleet {start}"))
    return words_of(command, **variables)[1:]


def follow(page, folder, run):
    """Saves the page's files in `folder` and calls `run` on its commands, as a reader would."""
    for language, text in blocks(page, "sh", "toml", "python"):
        if language == "sh":
            for command in lines_of(text):
                run(command)
        elif name := re.match(r"# (\w+\.(?:toml|py))\n", text):
            (folder / name[1]).write_text(text)
