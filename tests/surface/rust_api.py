"""Prints a crate's public API from its rustdoc pages, which unlike rustdoc's JSON show what it re-exports."""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What these offer is up to their own crates.
FOREIGN = {"Pod", "bf16", "f16"}
# What to take from each part of a page. The rest follows from it, or changes with the compiler.
PARTS = {
    "implementations": r".",
    "trait-implementations": r"type |impl(?!.* (StructuralPartialEq|TrivialClone) for )",
    "synthetic-implementations": r"impl.*\b(Send|Sync|Unpin) for ",
    "foreign-impls": r"impl",
    "implementors": r"impl",
}
# Where a field, a variant or a method begins in a declaration.
MEMBER = r"\n(?=(?:<[^>]*>)*    [^ )}])"


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|// \w+ (method|associated \w+)s?|ⓘ", "", markup).replace("<div", " <div")
    words = " ".join(html.unescape(re.sub(r"<.*?>", "", markup)).split())
    # Their order differs between compilers.
    words = words.replace("Sync + Send", "Send + Sync")
    return re.sub(r",? (?=[);])", "", words.replace("( ", "(")).rstrip(",")


def members(page: str) -> Iterator[str]:
    for part in page.split('<h2 id="')[1:]:
        if wanted := PARTS.get(part.partition('"')[0]):
            owner = ""
            for level, markup in re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', part, re.DOTALL):
                line = text(markup)
                owner = line if level == "3" else owner
                if re.match(wanted, line):
                    yield line if level == "3" else f"{owner} {{ {line} }}"


def main(folder: Path) -> None:
    items = re.findall(r'<li><a href="([\w/]+\.\w+\.html)">([\w:]+)</a>', (folder / "all.html").read_text())
    for file, name in sorted(items, key=lambda item: item[1]):
        print(f"{folder.name}::{name}")
        if name not in FOREIGN:
            page = (folder / file).read_text()
            declaration = re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)[0]
            lines = filter(None, map(text, re.split(MEMBER, declaration)))
            for line in [*lines, *sorted(set(members(page)))]:
                print("   ", line)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
