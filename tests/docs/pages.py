"""The manual's pages, and the blocks of code and the commands in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from typer.main import get_command

from regraft.cli.app import app

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PROGRAM = get_command(app)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None  # the last file that the paragraph above names
    runs: bool

    def lines(self):
        """The words of each shell command."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        elif self.language not in ("sh", "bash"):
            return []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def read(page):
    return page.read_text(encoding="utf-8")


def tokens(page):
    return MarkdownIt().enable("table").parse(read(page))


def blocks(page):
    above, marked = "", False
    for token in tokens(page):
        if token.type == "fence":
            files = re.findall(r"`([\w-]+\.(?:toml|csv))`", above)
            yield Block(token.info, token.content, files[-1] if files else None, runs=not marked)
        elif token.type == "inline":
            above = token.content
        marked = token.type == "html_block" and token.content.startswith("<!-- not run: ")


def code_spans(page):
    return [c.content for token in tokens(page) for c in token.children or () if c.type == "code_inline"]


def first_column(page, heading=""):
    """The code in the first cell of each table row, from `heading` to the next of any level."""
    text = read(page).partition(f"# {heading}\n")[2].partition("\n#")[0] if heading else read(page)
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`([\w.-]+)", cell)}


def flags_of(command):
    names = (name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts))
    return {name for name in names if name.startswith("-")} | {"--help"}
