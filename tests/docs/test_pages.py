"""Finds blocks that nothing runs, and checks the links, commands and targets that the prose names."""

import functools
import os
import re
import subprocess
import unittest
from collections.abc import Iterator

from cases import CASES, around
from pages import BLOCKS, CHECKOUT, PAGES, PLACE


@functools.cache
def usage(*subcommand: str) -> str:
    return subprocess.check_output([f"{os.environ['BUILT']}/weftlink", *subcommand, "--help"], text=True)


def commands() -> Iterator[str]:
    """Those that no case runs: in the prose, and in marked blocks."""
    for page in PAGES.values():
        yield from (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", page.prose))
    for block in BLOCKS.values():
        if block.is_marked:
            yield from re.findall(r"(?m)^(?:srun |target/\w+/)?(weftlink [^#\n]*)", block.text)


class Pages(unittest.TestCase):
    maxDiff = None

    def test_each_block_is_run_or_marked(self) -> None:
        texts = [around("blocks.rs"), *(text for it in CASES.values() for text in [it.script, *it.files.values()])]
        self.assertEqual(
            {name for text in texts for _, name in PLACE.findall(text)},
            {name for name, block in BLOCKS.items() if not block.is_marked},
            'give a block a case in cases.py, or start it with the comment "Needs hardware" or "Needs a cluster"',
        )

    def test_no_command_passes_for_output(self) -> None:
        for page in PAGES.values():
            for output in page.outputs:
                self.assertNotRegex(output, r"(?m)^(\$ |\./|(weftlink|cargo|make|cc|pip|\w+run) [a-z-])", page.path)
            self.assertNotRegex(page.prose, r"\n\n( {4}|\t)", f"{page.path} has a block with no fence")

    def test_marked_scripts_parse(self) -> None:
        for block in BLOCKS.values():
            if block.is_marked and block.language == "sh":
                subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)

    def test_named_subcommands_and_options_exist(self) -> None:
        for command in commands():
            if command.startswith("weftlink "):
                with self.subTest(command):
                    words, subcommand = command.split(" -- ")[0].split()[1:], list[str]()
                    while words and re.search(rf"(?ms)^Commands:.*^  {re.escape(words[0])} ", usage(*subcommand)):
                        subcommand.append(words.pop(0))
                    self.assertTrue(subcommand or words[0].startswith("-"))
                    for option in re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(words)):
                        self.assertRegex(usage(*subcommand), rf" {option}[ ,\[\n]")

    def test_named_targets_and_files_exist(self) -> None:
        targets = re.findall(r"(?m)^([\w-]+):", (CHECKOUT / "Makefile").read_text())
        for command in commands():
            with self.subTest(command):
                if target := re.match(r"make ([\w-]+)", command):
                    self.assertIn(target[1], targets)
                if path := re.match(r"(scripts|benches|tests|examples|ffi)/[\w./-]*", command):
                    self.assertTrue((CHECKOUT / path[0]).exists())

    def test_links_lead_somewhere(self) -> None:
        for page in PAGES.values():
            for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.prose):
                with self.subTest(f"{page.path.name}: {file}#{anchor}"):
                    path = (page.path.parent / file).resolve(strict=True) if file else page.path
                    if anchor:
                        self.assertIn(anchor, PAGES[path].anchors)
