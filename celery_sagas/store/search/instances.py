"""Finding all that is stored for a saga, to erase it. These may read a whole table."""

from collections.abc import Collection

import sqlalchemy as sa

from celery_sagas.api.lookups import LOCK_MARK
from celery_sagas.core import lanes
from celery_sagas.core.rows import ENDED, CallRow, StoredMessage, TaskRow
from celery_sagas.store.columns import json_text
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, belongs_here, using
from celery_sagas.store.tables import calls, messages, sagas, tasks, waits
from celery_sagas.store.tasks import COLUMNS, as_tasks

_s, _m, _t, _c = sagas.c, messages.c, tasks.c, calls.c


class ErasureSearch(Part):
    def messages(self, key: str) -> list[StoredMessage]:
        """Find the unfinished rows that may be for a saga with this key, or from one."""
        hashed = _m.key_hash.in_([lanes.hash_of(key), lanes.SEVERAL_KEYS])
        # A message that goes by lookup has no hash, and is held under its value.
        unknown = _m.key_hash.is_(None) & (_m.key.is_(None) | _m.saga_type.startswith(LOCK_MARK))
        named = sa.exists().where(waits.c.message_seq == _m.seq, waits.c.key == key)
        quoted = json_text({"key": key}).removeprefix("{").removesuffix("}")
        sent = sa.type_coerce(_m.meta, sa.Text).contains(quoted, autoescape=True)
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            _m.endpoint == ENDPOINT, sa.or_(_m.key == key, hashed, unknown, named, sent)
        )
        return rows_as(StoredMessage, self._sql.execute(select))

    def tasks(self, names: Collection[str], key: str) -> list[TaskRow]:
        """Lock the unfinished rows that a saga with this key caused."""
        theirs = _t.saga_key == key, _t.saga_type.in_(names), belongs_here(tasks)
        select = sa.select(*COLUMNS).where(*theirs, _t.state.not_in(ENDED)).order_by(_t.id)
        return as_tasks(self._sql.execute(using(select, tasks, "tasks_saga").with_for_update()))

    def calls(self, names: Collection[str], key: str) -> list[CallRow]:
        select = sa.select(*columns_of(calls, CallRow)).where(
            _c.key == key, _c.saga_type.in_(names), belongs_here(calls)
        )
        return rows_as(CallRow, self._sql.execute(select))
