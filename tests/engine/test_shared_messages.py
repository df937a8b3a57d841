"""One message with several receivers, when it is rejected, withdrawn or erased."""

import pytest

from celery_sagas import AskTimeout, Rejected
from celery_sagas.testing import Harness
from tests.engine.parts import Note, Open, collector, diary, fails
from tests.engine.test_lookups import Set, Webhook, approval


@pytest.mark.every_database
def test_a_rejection_does_not_take_an_event_from_its_other_receivers(endpoint):
    got, collect = collector(Note)
    picky, easy = diary(on_note=fails(error=Rejected), name="Picky"), diary()
    e = endpoint(easy, picky, collect)
    e.run(Open()), e.batch(Note(text="a"), Note(text="b")), e.run()
    assert (e.state(easy, "k").seen, e.state(picky, "k").seen) == (["open", "a", "b"], ["open"])
    assert [each.text for each in got] == ["a", "b"]
    events = [[each.event for each in e.instances.journal(cls, "k")][1:] for cls in (easy, picky)]
    assert events == [["handled"] * 2, ["rejected"] * 2]


def test_nor_a_message_by_lookup_from_its_other_matches():
    calls = fails(1, Rejected)
    with Harness(cls := approval(on_paid=calls)) as h:
        h.send(Set(id=1, invoice="i")), h.send(Set(id=2, invoice="i"))
        h.send(Webhook(invoice_id="i"))
        assert [each.seen for each in h.find(cls, invoice="i")] == [[], ["paid"]]


def test_a_question_that_one_receiver_rejects_has_no_effect_at_all():
    with Harness(easy := diary(), diary(on_note=fails(error=Rejected), name="Picky")) as h:
        h.send(Open())
        with pytest.raises(Rejected):
            h.ask(Note())
        assert h.state(easy, "k").seen == ["open"]


def test_a_question_that_waits_for_several_sagas_is_not_said_to_be_withdrawn():
    with Harness(*(classes := [diary(name="A"), diary(name="B")])) as h:
        h.send(Open()), [h.instances.pause(cls, "k") for cls in classes]
        with pytest.raises(AskTimeout) as caught:
            h.ask(Note(), timeout=1)
        [h.instances.resume(cls, "k") for cls in classes]
        handled = [h.state(cls, "k").seen == ["open", "note"] for cls in classes]
        assert handled == [not caught.value.withdrawn] * 2


@pytest.mark.parametrize("handled", [False, True])
def test_erasing_takes_a_message_by_lookup_unless_another_saga_matches_too(endpoint, handled):
    e = endpoint(cls := approval(on_paid=fails()), retry_delays=[])
    e.run(Set(id=1, invoice="own"), Set(id=2, invoice="both"), Set(id=3, invoice="both"))
    (e.run if handled else e.send)(Webhook(invoice_id="own"), Webhook(invoice_id="both"))
    e.instances.erase(cls, 1), e.instances.erase(cls, 2)
    assert [row.body for row in e.rows("messages")] == [b'{"invoice_id":"both"}']
    assert e.instances.journal(cls, 2)[-1].effects[0]["count"] == 1
