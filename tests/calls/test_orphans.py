"""A parent hears of a child that will never start, and an operator cannot start it twice."""

import pytest

from celery_sagas import InvalidArgument
from celery_sagas.broker import envelope
from tests.calls.parts import Begin, calling
from tests.calls.test_children import Parcel, Ship, family
from tests.support.driven import Driven
from tests.support.servers import unique_name


@pytest.mark.every_database
def test_erasing_a_child_that_failed_to_start_fails_the_call(harness):
    h, cls = family(harness, Ship(how="fail"), raise_errors=False)
    h.advance(100), h.instances.erase(Parcel, "p")
    assert (h.state(cls, "k").told, h.failed) == (["failed: Ship was erased."], [])


def test_a_child_that_middleware_skips_fails_the_call(harness):
    h = harness(cls := calling(Ship()), Parcel)
    h._runtime.registry.add_middleware(lambda m, ctx, go: isinstance(m, Ship) or go())
    h.send(Begin())
    assert h.state(cls, "k").told == ["failed: Ship was skipped by middleware."]


def test_retrying_a_child_that_has_yet_to_start_is_refused(harness):
    h, _ = family(harness, Ship(how="fail"), raise_errors=False)
    with pytest.raises(InvalidArgument, match="has yet to start"):
        h.calls.retry(h.calls[0])


def test_retrying_one_at_another_endpoint_sends_the_same_message_again(url):
    shop = Driven(url, calling(Ship()), routes={"Ship": unique_name()})
    shop.run(Begin()), shop.calls.retry(shop.calls.list()[0]), shop.run()
    first, second = shop.publisher.published
    assert envelope.wrap(first) == envelope.wrap(second)
    shop.close()
