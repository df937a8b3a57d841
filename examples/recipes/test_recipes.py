from datetime import datetime, timedelta, timezone

import pytest

from examples.recipes import debounce, digest, dunning, tenant_import, trial, webhook

DAY = timedelta(days=1)


@pytest.mark.parametrize(("answers", "tries"), [([False, True], [1, 4]), ([False] * 3, [1, 4, 11])])
def test_dunning_suspends_only_if_every_try_is_declined(saga_harness, answers, tries):
    harness = saga_harness(dunning.dunning)
    began, left = harness.now, iter(answers)
    harness.stub(dunning.retry_card, returns=lambda invoice: next(left))

    harness.send(dunning.PaymentFailed(invoice="A-1"))
    harness.advance(30 * DAY)

    assert [(task.at - began).days for task in harness.tasks] == tries
    assert bool(harness.messages(dunning.Suspend)) == (True not in answers)


def test_a_payment_during_the_last_try_ends_the_dunning(saga_harness):
    harness = saga_harness(dunning.dunning)
    harness.stub(dunning.retry_card, returns=False, after=10)
    harness.send(dunning.PaymentFailed(invoice="A-1"))
    harness.advance(11 * DAY + timedelta(seconds=25))
    assert len(harness.calls) == 1

    harness.send(dunning.PaidByHand(invoice="A-1"))
    harness.advance(30 * DAY)

    assert harness.messages(dunning.Suspend) == []


def test_a_trial_converts_with_a_card_and_is_reminded_without(saga_harness):
    harness = saga_harness(trial.Trial, now=datetime(2031, 3, 1, 12, tzinfo=timezone.utc))
    for account in ("acme", "globex"):
        harness.send(trial.TrialStarted(account=account, zone="America/New_York"))
    harness.send(trial.CardAdded(account="acme"))
    # New York's clocks have changed by then.
    assert harness.timeouts[0].due_at == datetime(2031, 3, 12, 13, tzinfo=timezone.utc)

    harness.advance(14 * DAY)

    assert harness.messages(trial.CardNeeded) == [trial.CardNeeded(account="globex")]
    ended = {each.account: each.converted for each in harness.messages(trial.TrialEnded)}
    assert ended == {"acme": True, "globex": False}


def test_a_webhook_that_comes_early_and_twice_pays_once(saga_harness):
    harness = saga_harness(webhook.Payment)
    harness.stub(webhook.create_charge, returns=webhook.create_charge, after=5)
    harness.send(webhook.CollectPayment(order="O-1"))

    for _ in range(2):
        webhook.on_webhook(harness.sagas, {"id": "evt_1", "charge": "ch_O-1"})
    assert harness.messages(webhook.OrderPaid) == []
    harness.advance(DAY)

    assert harness.messages(webhook.OrderPaid) == [webhook.OrderPaid(order="O-1")]
    assert harness.failed == []


def test_a_small_import_does_not_wait_for_a_large_one_and_the_rate_holds(saga_harness):
    harness = saga_harness(tenant_import.tenant_import, sagas_limits=tenant_import.LIMITS)
    harness.stub(tenant_import.fetch, returns=100)
    harness.send(tenant_import.StartImport(tenant="large", pages=20))
    harness.send(tenant_import.StartImport(tenant="small", pages=2))

    harness.advance(60)

    done = [(each.tenant, each.rows) for each in harness.messages(tenant_import.Imported)]
    assert done == [("small", 200), ("large", 2000)]
    assert harness.tasks[-1].at - harness.tasks[0].at >= timedelta(seconds=4)


@pytest.mark.parametrize(("edits", "indexed_at"), [(3, [70]), (17, [300, 350])])
def test_edits_are_indexed_when_they_pause_or_after_five_minutes(saga_harness, edits, indexed_at):
    harness = saga_harness(debounce.edited)
    began = harness.now
    for _ in range(edits):
        harness.send(debounce.Edited(document="D-1"))
        harness.advance(20)
    harness.advance(DAY)

    assert [(task.at - began).seconds for task in harness.tasks] == indexed_at


def test_a_digest_has_each_comment_once(saga_harness):
    harness = saga_harness(digest.Digest)

    for text in "abc":
        harness.send(digest.Commented(user="ann", text=text))
        harness.advance(timedelta(minutes=40))
    harness.advance(DAY)

    assert [task.args for task in harness.tasks] == [("ann", ["a", "b"]), ("ann", ["c"])]
