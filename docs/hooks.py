"""For MkDocs: the built manual has no other files, so it takes in the examples that it links to."""

import re
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"\[([^\]]+)\]\(\.\./([^ )]+)[^)]*\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    paths = dict.fromkeys(path for _, path in _LINK.findall(markdown))
    listings = [
        f"## `{path}`\n\n```python\n{(_ROOT / path).read_text('utf-8')}```"
        for path in paths
        if path.startswith("examples/")
    ]
    return "\n\n".join([_LINK.sub(r"\1 (`\2`)", markdown), *listings])
