"""Prometheus's text format."""

from collections.abc import Mapping

from flask import Response

# One number, or one for each status.
Figure = float | Mapping[str, float]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def gauges(meanings: Mapping[str, str], values: Mapping[str, Mapping[str, Figure]]) -> Response:
    """`values` holds each endpoint's figures by name. Those under "" belong to no endpoint."""
    lines = []
    for name, meaning in meanings.items():
        metric = f"celery_sagas_{name}"
        lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} gauge"]
        for endpoint, figures in values.items():
            own = [f'endpoint="{endpoint.translate(_ESCAPES)}"'] if endpoint else []
            figure = figures.get(name, {})
            for status, value in figure.items() if isinstance(figure, Mapping) else [("", figure)]:
                labels = ",".join(own + [f'status="{status}"'] * bool(status))
                lines.append(f"{metric}{{{labels}}} {value}" if labels else f"{metric} {value}")
    return Response(
        "\n".join([*lines, ""]), content_type="text/plain; version=0.0.4; charset=utf-8"
    )
