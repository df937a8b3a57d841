"""Serve the pages from a thread, or from a command of their own."""

import http.client
import re
import socket
import ssl
import subprocess
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path

from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.support import wait_until
from tests.support.site import ROOT


@contextmanager
def serving(app, tls=None):
    server = make_server("127.0.0.1", 0, app, threaded=True, ssl_context=tls)
    thread = threading.Thread(target=server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def tls_proxy(url, folder):
    """As nginx does unless told otherwise, it passes on neither the scheme nor the host."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    @Request.application
    def proxy(request):
        headers = {name: value for name, value in request.headers if name != "Host"}
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as upstream:
            upstream.request(
                request.method, request.environ["RAW_URI"], request.get_data(), headers
            )
            answer = upstream.getresponse()
            return Response(answer.read(), answer.status, answer.getheaders())

    with serving(proxy, tls) as address:
        yield address


@contextmanager
def dead_address():
    """A port of our own at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


class Served:
    """A command that prints the address at which it serves."""

    def __init__(self, process, log):
        self.process, self._log = process, log

    def output(self):
        return self._log.read_text()

    def printed_link(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"The command ended:\n{self.output()}")
        found = re.search(r"is at (http://\S+)\s", self.output())
        return found and found[1]

    @property
    def secret(self):
        return wait_until(lambda: re.search(r"secret:\n(\w+)\n", self.output()), "the secret")[1]


@contextmanager
def running(command, env):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log)
        try:
            served = Served(process, Path(log.name))
            served.link = wait_until(served.printed_link, "the server's address", timeout=120)
            served.url = served.link.rpartition("/")[0]
            yield served
        finally:
            process.terminate()
            process.wait(60)
