"""In a harness, an inline call is an ordinary one that says it is inline."""

import pytest
from celery import signature

from celery_sagas import InvalidArgument, Message, Saga, TaskSucceeded, starts, workflow
from celery_sagas.testing import Harness


class Asked(Message):
    id: str


class Quote(Saga, key="id"):
    id: str
    total: int = 0

    @starts
    def asked(self, message: Asked, ctx):
        inline = "yes" if self.id == "text" else True
        target = Asked(id="other") if self.id == "child" else signature("price")
        ctx.call(target, on_success=self.priced, inline=inline)

    def priced(self, outcome: TaskSucceeded[int], ctx):
        self.total = outcome.result


@workflow
async def quote(flow, inline: bool | str = True) -> int:
    return await flow.call(signature("price"), returns=int, undo=signature("drop"), inline=inline)


@workflow
async def parent(flow) -> int:
    return await flow.call(quote.s(), inline=True)


@pytest.mark.parametrize("inline", [True, False])
def test_a_stub_answers_the_call_which_says_whether_it_is_inline(inline):
    with Harness(quote) as harness:
        harness.stub("price", returns=12, after=5)
        handle = quote.delay(inline)
        assert [(call.is_inline, call.skips_broker) for call in harness.calls] == [(inline, False)]
        assert handle.get(timeout=5) == 12


def test_a_stub_answers_a_saga_classes_inline_call():
    with Harness(Quote) as harness:
        harness.stub("price", returns=12)
        harness.send(Asked(id="7"))
        assert harness.state(Quote, "7").total == 12


def test_the_undo_of_an_inline_call_is_not_inline():
    with Harness(quote) as harness:
        harness.stub("price", returns=12, after=5), harness.stub("drop", returns=None, after=60)
        quote.delay().abort("changed my mind")
        harness.advance(5)
        assert [(call.task, call.is_inline) for call in harness.calls] == [("drop", False)]


@pytest.mark.parametrize(
    ("start", "error"),
    [
        (lambda _: parent.delay(), "inline= is for a task, and this call starts a child saga"),
        (lambda h: h.send(Asked(id="child")), "inline= is for a task, and this call starts a"),
        (lambda _: quote.delay("yes"), "inline= takes True or False, not 'yes'"),
        (lambda h: h.send(Asked(id="text")), "inline= takes True or False, not 'yes'"),
    ],
    ids=["child workflow", "child saga", "text in a workflow", "text in a saga"],
)
def test_a_wrong_use_of_inline_is_refused(start, error):
    with Harness(parent, quote, Quote) as harness:
        with pytest.raises(InvalidArgument, match=error):
            start(harness)
        assert harness.calls == []
