"""Reads the manual's pages, and puts their fenced blocks into other text."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# A line that stands for a block.
PLACE = re.compile(r"^( *)(?://|#) block: (\S+)$", re.M)


@dataclass
class Block:
    language: str
    text: str

    @property
    def is_marked(self) -> bool:
        return bool(re.match(r"(#!.*\n)?(#|//) Needs (a cluster|hardware)\b", self.text))


@dataclass
class Page:
    """A block's name is its page and section, as in a link, and then /2 for the section's second, and so on."""

    path: Path
    prose: str = ""
    anchors: set[str] = field(default_factory=set)
    blocks: dict[str, Block] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)


def read(path: Path, text: str) -> Page:
    page, section, counts = Page(path), path.name, Counter[str]()
    lines = iter(text.splitlines(keepends=True))
    for line in lines:
        if fence := re.match(r"\s*(`{3,}|~{3,})(.*)", line):
            body = ""
            while (line := next(lines)).strip() != fence[1]:
                body += line
            if fence[2] == "text":
                page.outputs.append(body)
            else:
                counts[section] += 1
                name = section if counts[section] == 1 else f"{section}/{counts[section]}"
                page.blocks[name] = Block(fence[2], textwrap.dedent(body))
            continue
        page.prose += line
        if heading := re.match(r"(#+) (.*)", line):
            anchor = re.sub(r"[^\w -]", "", heading[2].lower()).replace(" ", "-")
            page.anchors.add(anchor)
            section = path.name if heading[1] == "#" else f"{path.name}#{anchor}"
    return page


PAGES = {path: read(path, path.read_text()) for path in [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")]}
BLOCKS = {name: block for page in PAGES.values() for name, block in page.blocks.items()}


def fill(text: str) -> str:
    return PLACE.sub(lambda place: textwrap.indent(BLOCKS[place[2]].text, place[1]), text)
