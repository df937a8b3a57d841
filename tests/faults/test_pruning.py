"""Pruning a large backlog of expired rows while the endpoint works."""

from tests.faults.app import Act

LONG_AGO = "now() - interval '30 days'"
EXPIRED = {
    "receipts": (80_000, "message_id, kind, at", f"n, 'seen', {LONG_AGO}"),
    "events": (
        10_000,
        "event, at, saga_type, details, in_journal, ages_from",
        f"'ended', {LONG_AGO}, 'Account', '{{}}', false, {LONG_AGO}",
    ),
    "sagas": (
        10_000,
        "key, saga_type, id, status, meta, completed_at",
        f"n, 'Account', n, 'completed', '{{}}', {LONG_AGO}",
    ),
}


def test_three_pruners_clear_a_large_backlog_under_traffic_and_keep_unfinished_work(lab):
    worker = lab.worker()
    lab.sagas.send(Act(item="failed", saga="failed", does="run_bad_sql"))
    lab.send(Act(item="unsent", saga="live", does="send_mail_tomorrow"))
    lab.settle(parked=1, unsent=1)
    worker.kill()
    lab.sql(f"UPDATE celery_sagas_messages SET ordered_at = {LONG_AGO}, failed_at = {LONG_AGO}")
    lab.sql(f"UPDATE celery_sagas_sagas SET started_at = {LONG_AGO}, updated_at = {LONG_AGO}")
    for table, (count, columns, values) in EXPIRED.items():
        lab.sql(
            f"INSERT INTO celery_sagas_{table} (endpoint, {columns}) "
            f"SELECT '{lab.endpoint}', {values} FROM generate_series(1, {count}) AS n"
        )
    lab.sql("ANALYZE")
    for _ in range(3):
        lab.worker("--concurrency=1")

    def pruned_under_traffic():
        lab.wait_for("fired", *lab.send(*lab.deposits(20)))
        ages = {"receipts": "at", "events": "at", "sagas": "completed_at"}
        return not any(
            lab.sql(
                f"SELECT 1 FROM celery_sagas_{table} WHERE endpoint = '{lab.endpoint}' "
                f"AND {age} < now() - interval '8 days' LIMIT 1"
            )
            for table, age in ages.items()
        )

    lab.wait_until(pruned_under_traffic, timeout=150)
    lab.send(Act(item="still live", saga="live", does="nothing"))
    lab.settle(parked=1, unsent=1)
