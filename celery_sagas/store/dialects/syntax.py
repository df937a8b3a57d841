"""What the text of a handler's statement says that it may do."""

import re

# In the error that stops a handler from ending its transaction.
REFUSAL = "celery-sagas refuses this commit"
SAVEPOINT = re.compile(r"\s*(SAVEPOINT|RELEASE|ROLLBACK\s+(\w+\s+)?TO)\b[^;]*$", re.IGNORECASE)
_DATA = re.compile("SELECT |INSERT |UPDATE |DELETE ")
_SELECT = re.compile(r"\s*SELECT\b[^;]*$", re.IGNORECASE)
_BEFORE_BRACKET = re.compile(r'\b(\w+)"?\s*\(')
# Keywords, and the functions that ORMs use most. Any other function may write.
_HARMLESS = re.compile(
    "SELECT|FROM|JOIN|ON|WHERE|HAVING|BY|AND|OR|NOT|IN|ANY|EXISTS|WHEN|THEN|ELSE|OVER|FILTER"
    "|CAST|COALESCE|COUNT|SUM|AVG|MIN|MAX|LOWER|UPPER",
    re.IGNORECASE,
)

_ENDING = re.compile(
    r"(COMMIT|ABORT|ROLLBACK(?!\s+(\w+\s+)?TO\b))(\s+(WORK|TRANSACTION|AND|NO|CHAIN))*$",
    re.IGNORECASE,
)


class Syntax:
    """How a database quotes and comments, which is enough to tell its statements apart."""

    def __init__(self, *skipped: str) -> None:
        self._skipped = re.compile("|".join(skipped), re.DOTALL)

    def statements(self, text: object) -> list[str]:
        """Split the text into statements. Where it matters, strings and comments are left out."""
        text = text.decode("latin-1") if isinstance(text, bytes | bytearray) else str(text)
        if ";" not in text and _DATA.match(text):
            return [text]
        return [each.strip() for each in self._skipped.sub(" ", text).split(";")]

    def ends_transaction(self, text: object) -> bool:
        return any(map(_ENDING.match, self.statements(text)))


def _quoted(mark: str, *, backslashes: bool = False) -> str:
    if backslashes:
        return rf"{mark}[^{mark}\\]*(?:(?:\\.|{mark}{mark})[^{mark}\\]*)*{mark}"
    return f"{mark}[^{mark}]*{mark}"


def mysql_syntax(*, backslashes: bool) -> Syntax:
    strings = (_quoted(mark, backslashes=backslashes) for mark in "'\"")
    # What is inside /*!50000 ... */ is run.
    comments = r"/\*M?!\d*", r"/\*.*?\*/", r"\*/", r"(?:#|--(?=\s|$))[^\n]*"
    return Syntax(*strings, _quoted("`"), *comments)


# PostgreSQL's, which will do for SQLite too.
STANDARD = Syntax(
    r"\b[Ee]" + _quoted("'", backslashes=True),
    _quoted("'"),
    _quoted('"'),
    r"(?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?\1",
    r"/\*.*?\*/",
    r"--[^\n]*",
)


def may_write(statement: object) -> bool:
    """Returns False only for a savepoint's statements, and for a SELECT that plainly only reads."""
    if not isinstance(statement, str):
        return True
    if _SELECT.match(statement):
        return not all(map(_HARMLESS.fullmatch, _BEFORE_BRACKET.findall(statement)))
    return not SAVEPOINT.match(statement)
