"""Prometheus's text format."""

from collections.abc import Mapping

from flask import Response

# The names and values of some labels.
Labels = tuple[tuple[str, str], ...]
# One number, or one for each status, or for each set of labels.
Figure = float | Mapping[str, float] | Mapping[Labels, float]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def gauges(meanings: Mapping[str, str], values: Mapping[str, Mapping[str, Figure]]) -> Response:
    """`values` holds each endpoint's figures by name. Those under "" belong to no endpoint."""
    lines = []
    for name, meaning in meanings.items():
        metric = f"celery_sagas_{name}"
        lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} gauge"]
        for endpoint, figures in values.items():
            own = [("endpoint", endpoint)] if endpoint else []
            figure = figures.get(name, {})
            for part, value in figure.items() if isinstance(figure, Mapping) else [((), figure)]:
                pairs = *own, *((("status", part),) if isinstance(part, str) else part)
                labels = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in pairs)
                lines.append(f"{metric}{{{labels}}} {value}" if labels else f"{metric} {value}")
    return Response(
        "\n".join([*lines, ""]), content_type="text/plain; version=0.0.4; charset=utf-8"
    )
