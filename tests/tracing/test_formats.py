"""A trace as version 1 of the events recorded it, and its report. Neither is ever edited."""

import json
import re
import unittest
from collections.abc import Iterator
from pathlib import Path

from support import mixed, report, run

KEPT = Path(__file__).parent / "kept"


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(part, f"{path}/{key}")
    elif not path.endswith("/folder"):
        yield path, value


def declared(trace: Path) -> set[tuple[str, str, str]]:
    """Each event's name, with each field's name and type."""
    text = run("babeltrace2", "--output-format=ctf-metadata", next(trace.rglob("metadata")).parent).stdout
    events = re.findall(r'name = "weftlink:(\w+)";(.*?)^};', text, re.DOTALL | re.MULTILINE)
    field = r"(string|size = \d+;)(?: align = \d+;( signed = \d).*)? _(\w+);"
    return {(event, name, kind + sign) for event, body in events for kind, sign, name in re.findall(field, body)}


class Version1(unittest.TestCase):
    def test_its_report_says_all_that_it_did(self) -> None:
        kept = set(leaves(json.loads((KEPT / "report-1.json").read_text())))
        self.assertEqual(kept - set(leaves(report(KEPT / "trace-1"))), set())

    def test_every_event_is_still_declared_with_its_fields(self) -> None:
        kept = declared(KEPT / "trace-1")
        self.assertIn(("send_begin", "peer"), {field[:2] for field in kept})
        self.assertEqual(kept - declared(mixed("shm")), set())
