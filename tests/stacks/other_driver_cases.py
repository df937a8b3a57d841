"""A driver that is not supported works as far as it did in the release, and is warned about."""

import sqlalchemy as sa
from sqlalchemy.orm import Session

from tests.engine.parts import Open, diary
from tests.support.driven import Driven


def test_mysql_connector_is_warned_about_and_shares_a_session(mysql_url, caplog):
    engine, Diary = sa.create_engine(mysql_url.replace("+mysqldb", "+mysqlconnector")), diary()
    e = Driven(engine, Diary)
    assert '"mysqlconnector" is not supported' in caplog.text
    e.migrate()
    with Session(engine) as session:
        for key, end in (("undone", session.rollback), ("kept", session.commit)):
            e.send(Open(key=key), session=session)
            end()
    e.run()
    assert [bool(e.state(Diary, key)) for key in ("undone", "kept")] == [False, True]
    engine.dispose()
