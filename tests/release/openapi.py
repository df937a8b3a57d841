"""The console's and the monitor's OpenAPI documents. Run it to rewrite their snapshots."""

import json
from pathlib import Path

from tests.release.public_api import sites


def snapshot(site):
    return Path(__file__).with_name(f"openapi_{site}.json")


def document(site):
    """Without the package's version, or the docstrings that only some pydantic versions copy."""
    found = sites()[site].test_client().get("/api/openapi.json").json
    del found["info"]["version"]
    for schema in found["components"]["schemas"].values():
        schema.pop("description", None)
    return found


if __name__ == "__main__":
    for name in sites():
        text = json.dumps(document(name), indent=1, sort_keys=True)
        snapshot(name).write_text(text + "\n", encoding="utf-8")
