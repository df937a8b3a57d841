"""Old and new code on the same rows."""

import pytest

from celery_sagas import Message, Saga, handles, on_timeout, starts
from tests.engine.parts import Note, Open, diary


def renamed(aliases):
    class Chime(Message, aliases=["Ring"] if aliases else []):
        text: str

    class Remark(Message, aliases=["Note"] if aliases else []):
        key: str
        text: str

    class Journal(Saga, key="key", aliases=["Diary"] if aliases else []):
        key: str
        seen: list[str] = []

        @starts
        def remarked(self, message: Remark, ctx):
            self.seen.append(message.text)

        @on_timeout
        def chimed(self, timeout: Chime, ctx):
            self.seen.append(timeout.text)

    return Journal


@pytest.mark.every_database
def test_aliases_keep_renamed_sagas_messages_and_timeouts_working(endpoint):
    old = endpoint(diary())
    old.run(Open(after=30 * 86_400))
    old.send(Note())
    cls = renamed(aliases=True)
    new = endpoint(cls, endpoint=old.endpoint)
    assert [t.message.text for t in new.timeouts.list(saga=cls)] == ["ring"]
    new.advance(days=31)
    assert new.state(cls, "k").seen == ["open", "note", "ring"]
    assert len(new.rows("sagas")) == 1


@pytest.mark.every_database
def test_without_an_alias_the_timeout_is_kept_and_its_error_gives_the_fix(endpoint):
    old = endpoint(diary())
    old.run(Open(after=60))
    new = endpoint(renamed(aliases=False), endpoint=old.endpoint, retry_delays=[])
    new.advance(61)
    assert 'aliases=["Diary"]' in new.failed.list()[0].error
    assert [t.failed for t in new.timeouts.list()] == [True]


class First(Saga, key="key", name="Card"):
    key: str
    tag: str = ""

    @starts
    def noted(self, message: Note, ctx):
        self.tag = message.text


class Second(Saga, key="key", name="Card", version=2):
    key: str
    tags: list[str] = []
    count: int = 0

    @classmethod
    def upgrade_state(cls, state, version):
        return {"key": state["key"], "tags": [state["tag"]]}

    @starts
    def noted(self, message: Note, ctx):
        self.tags.append(message.text)
        self.count += 1

    @handles
    def opened(self, message: Open, ctx):
        pass


def test_new_code_upgrades_state_and_an_old_worker_defers_it_unharmed(endpoint):
    old = endpoint(First, immediate_retries=0, retry_delays=[])
    new = endpoint(Second, endpoint=old.endpoint)
    old.run(Note(text="a"))
    new.run(Note(text="b"))
    old.run(Note(text="c"), Note(key="other"))
    for _ in range(3):
        old.advance(10)
    assert old.failed.list() == [] and old.state(First, "other").tag == "note"
    assert new.state(Second, "k") == Second(key="k", tags=["a", "b"], count=1)
    new.advance(60)
    assert new.state(Second, "k") == Second(key="k", tags=["a", "b", "c"], count=2)
