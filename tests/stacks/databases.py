"""The database servers of the stacks."""

import getpass

import sqlalchemy as sa

from chaos import servers
from chaos.server import HOST
from tests.stacks.installing import conda_programs


class MySQL(servers.Database):
    """Its URL is an administrator's, from which the tests make ordinary accounts."""

    name = "mysql"

    def __init__(self, version, *options):
        super().__init__()
        self._options = options
        self._program = str(conda_programs(f"mysql-server={version}") / "mysqld")
        # Unlike PostgreSQL it can run as root, and no other account need be able to read .stacks/.
        self._account = None

    def url(self, port=None):
        return f"mysql+pymysql://sagas:for-tests@{HOST}:{port or self.port}/{self.name}"

    def _prepare(self, stack):
        self._run([*self._start(), "--initialize-insecure"])
        (self.folder / "init.sql").write_text(
            "CREATE USER IF NOT EXISTS sagas IDENTIFIED BY 'for-tests';\n"
            "GRANT ALL ON *.* TO sagas WITH GRANT OPTION;\n"
        )

    def _command(self):
        address = [f"--bind-address={HOST}", f"--port={self.port}", "--socket=socket", "--mysqlx=0"]
        quick = ["--sync-binlog=0", "--innodb-flush-log-at-trx-commit=2"]
        return [
            *self._start(),
            *address,
            *quick,
            *self._options,
            f"--init-file={self.folder}/init.sql",
        ]

    def _start(self):
        user = getpass.getuser()
        return [self._program, "--no-defaults", f"--datadir={self.folder}/data", f"--user={user}"]


class Through:
    """A server whose URL names another driver."""

    def __init__(self, driver, server):
        self._driver, self._server = driver, server

    def __enter__(self):
        self._server.__enter__()
        return self

    def __exit__(self, *error):
        self._server.__exit__(*error)

    def url(self):
        url = sa.make_url(self._server.url())
        url = url.set(drivername=f"{url.get_backend_name()}+{self._driver}")
        return url.render_as_string(hide_password=False)
