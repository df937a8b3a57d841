"""The guarantees page points at tests that exist."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "guarantees.md"
LINK = re.compile(r'\]\((\.\./tests/\S+) "(\w+)"\)')


def test_each_promise_links_to_tests_that_exist():
    text = PAGE.read_text()
    promises = [section for section in text.split("\n## ") if section[0].isdigit()]
    assert len(promises) == 8
    assert all(LINK.search(promise) for promise in promises)

    links = LINK.findall(text)
    assert len(links) == text.count("../tests/")
    for path, name in links:
        assert f"def {name}(" in (PAGE.parent / path).read_text(), f"{path} has no {name}"
