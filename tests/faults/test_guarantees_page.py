"""The guarantees page points at tests that exist."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "guarantees.md"


def test_each_promise_links_to_files_of_tests():
    promises = PAGE.read_text(encoding="utf-8").split("\n## ")[1:]
    assert [int(promise.partition(".")[0]) for promise in promises] == list(range(1, 14))

    for promise in promises:
        paths = re.findall(r"\]\((\.\./tests/\S+?)\)", promise)
        assert paths
        assert all("\ndef test_" in (PAGE.parent / path).read_text("utf-8") for path in paths)
