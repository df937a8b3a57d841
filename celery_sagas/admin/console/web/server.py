"""Serve an app with waitress."""

import signal
from collections.abc import Callable

import waitress
from flask import Flask

from celery_sagas.admin.console.web.guards import MAX_BODY_BYTES


def serve(app: Flask, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until Ctrl-C or SIGTERM. `announce` gets the address, once it accepts connections."""
    name = "127.0.0.1" if host == "localhost" else host
    # Waitress reads a whole body before the app sees it. Up to here, the app explains the limit.
    server = waitress.create_server(
        app, host=name, port=port, max_request_body_size=2 * MAX_BODY_BYTES, threads=8
    )
    bound = getattr(server, "effective_port", port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        announce(f"http://[{name}]:{bound}/" if ":" in name else f"http://{name}:{bound}/")
        server.run()
    finally:
        server.close()
