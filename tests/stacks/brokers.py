"""The brokers of the stacks."""

import os
import socket
import sys
from contextlib import suppress

from chaos import servers
from chaos.server import HOST, Server, end
from tests.stacks.installing import conda_programs

#: With these, no AWS client looks for credentials or a region anywhere else.
NO_AWS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class RabbitMQ4(servers.RabbitMQ):
    def __init__(self):
        super().__init__()
        self._programs = conda_programs("rabbitmq-server=4.2")
        # No other account need be able to read .stacks/.
        self._account = None

    def _prepare(self, stack):
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.local = {HOST}:{self.port}\n")
        stack.callback(end, self._spawn([str(self._programs / "epmd")]))

    def _command(self):
        return [str(self._programs.parent / "lib" / "rabbitmq" / "sbin" / "rabbitmq-server")]

    def _environment(self):
        return super()._environment() | {"PATH": f"{self._programs}:{os.environ['PATH']}"}


class Moto(Server):
    """Stands in for SQS."""

    def __init__(self):
        super().__init__()
        self._account = None

    @property
    def endpoint_url(self):
        return f"http://{HOST}:{self.port}"

    def url(self, port=None):
        return f"sqs://dummy:dummy@{HOST}:{port or self.port}"

    def _command(self):
        return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(self.port)]

    def _environment(self):
        return super()._environment() | NO_AWS | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}

    def _answers(self):
        with suppress(OSError), socket.create_connection((HOST, self.port), 1):
            return True
        return False
