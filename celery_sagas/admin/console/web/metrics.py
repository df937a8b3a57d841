"""Prometheus's text format."""

from collections.abc import Mapping

from flask import Response

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def gauges(meanings: Mapping[str, str], values: Mapping[str, Mapping[str, float]]) -> Response:
    """`values` holds each endpoint's figures by name. Those under "" belong to no endpoint."""
    lines = []
    for name, meaning in meanings.items():
        metric = f"celery_sagas_{name}"
        lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} gauge"]
        for endpoint, figures in values.items():
            label = f'{{endpoint="{endpoint.translate(_ESCAPES)}"}}' if endpoint else ""
            if name in figures:
                lines.append(f"{metric}{label} {figures[name]}")
    return Response(
        "\n".join([*lines, ""]), content_type="text/plain; version=0.0.4; charset=utf-8"
    )
