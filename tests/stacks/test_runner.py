import re

import pytest

from tests.stacks import __main__ as runner
from tests.stacks.installing import ROOT
from tests.stacks.matrix import STACKS, Stack


def test_the_manual_has_a_row_for_each_stack_and_a_stack_for_each_row():
    page = (ROOT / "docs" / "supported.md").read_text(encoding="utf-8")
    table = re.search(r"^\|.*\| Stacks \|\n\|[-|]+\n((?:\|.*\n)+)", page, re.MULTILINE)[1]
    named = [re.findall(r"`(.+?)`", row.split("|")[-2]) for row in table.splitlines()]
    assert all(named)
    assert {name for row in named for name in row} == set(STACKS)


def test_a_name_picks_its_stack_and_a_part_picks_all_that_have_it(monkeypatch):
    monkeypatch.setattr(runner, "STACKS", dict.fromkeys(["pg", "pg-2", "my-8", "my-9"]))
    assert runner.chosen([]) == ["pg", "pg-2", "my-8", "my-9"]
    assert runner.chosen(["pg", "MY", "my-8"]) == ["pg", "my-8", "my-9"]
    with pytest.raises(LookupError, match=r'"oracle".*pg-2'):
        runner.chosen(["pg", "oracle"])


def test_a_stack_that_cannot_start_fails_the_run_and_stops_no_other(monkeypatch, capsys):
    def absent():
        raise FileNotFoundError("mysqld is not installed.")

    stacks = {"absent": Stack([], {"mysql": absent}), "fine": Stack(["--version"])}
    monkeypatch.setattr(runner, "STACKS", stacks)
    assert runner.main([]) == 1
    assert re.search(r"not installed.*absent +NOT RUN.*fine +passed", capsys.readouterr().out, re.S)
