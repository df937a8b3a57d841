"""For MkDocs: the built manual has no test files, so a link to a test becomes its name."""

import re

_TEST_LINK = re.compile(r'\[([^\]]+)\]\(\.\./(tests/[^ )]+)(?: "\w+")?\)')


def on_page_markdown(markdown: str, **_: object) -> str:
    return _TEST_LINK.sub(r"\1 (`\2`)", markdown)
