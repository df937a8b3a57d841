"""What is particular to reading reports from Redis."""

import json
import time
from contextlib import ExitStack

from kombu import Connection

from celery_sagas.admin.monitor.redis_list import RedisList
from tests.monitor.reporting import requested
from tests.monitor.rig import Rig
from tests.support import wait_until


def test_a_task_that_a_worker_holds_for_its_eta_is_left_alone(private_redis, sqlite_url):
    with ExitStack() as stack:
        options = {"visibility_timeout": 86400}
        worker = stack.enter_context(Connection(private_redis.url(), transport_options=options))
        tasks, client = worker.SimpleQueue("tasks"), worker.default_channel.client
        tasks.put({"eta": "tomorrow"})
        held = tasks.get_nowait()
        client.zadd("unacked_index", {held.delivery_tag: time.time() - 2 * 3600})
        # As `celery -b URL sagas monitor` is: with none of the application's options.
        rig = Rig(stack, private_redis.url(), "fleet", sqlite_url, broker_transport_options={})
        rig.start()

        rig.publish(*requested())
        wait_until(lambda: rig.items("timeouts"), "the timeout")
        rig.monitor.stop()

        assert (client.llen("tasks"), client.hlen("unacked")) == (0, 1)


def test_an_item_that_is_not_a_kombu_message_is_parked_as_it_was(rig_on, redis_url):
    rig = rig_on(redis_url)
    frames = [{"body": "?", "properties": 1}, {"body": 1, "properties": {}}, {"headers": {}}]
    frames += [{"body": "a", "properties": {"body_encoding": "base64"}}, {"__type__": "x"}]
    items = [b"", b"plain", b"[]", b"null", b"[" * 5000, requested()[1]]
    items += [json.dumps(frame).encode() for frame in frames]
    rig.channel.client.lpush(rig.reports.name, *items, b"\xff\xfe")
    rig.publish(*requested())

    rig.start()

    wait_until(lambda: rig.items("timeouts"), "the timeout")
    parked = rig.items("parked")
    assert {each["body"] for each in parked} == {"\\xff\\xfe", *(item.decode() for item in items)}
    assert all("not in Kombu's format" in each["error"] for each in parked)
    assert rig.client.get("/parked").status_code == 200


def test_reports_are_found_under_a_key_prefix(rig_on, redis_url):
    rig = rig_on(redis_url, broker_transport_options={"global_keyprefix": "site:"})
    rig.publish(*requested())

    rig.start()

    wait_until(lambda: rig.items("timeouts"), "the timeout")
    wait_until(lambda: not rig.channel.client.llen(rig.reports.name), "an empty queue")


def test_a_reader_removes_only_what_it_has_read(rig_on, redis_url):
    rig = rig_on(redis_url)
    client, name = rig.channel.client, rig.reports.name
    slow, quick = RedisList(rig.channel, name, 100), RedisList(rig.channel, name, 100)
    client.lpush(name, b"1", b"2")
    read = slow.oldest(10)

    quick.remove(quick.oldest(1))
    client.lpush(name, b"3", b"4")
    slow.remove(read)

    assert [item.start for item in slow.oldest(10)] == [b"3", b"4"]
