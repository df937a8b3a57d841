"""What the text of a handler's statement says that it may do."""

import re

SAVEPOINT = re.compile(r"\s*(SAVEPOINT|RELEASE|ROLLBACK\s+(\w+\s+)?TO)\b[^;]*$", re.IGNORECASE)
_SELECT = re.compile(r"\s*SELECT\b[^;]*$", re.IGNORECASE)
_BEFORE_BRACKET = re.compile(r'\b(\w+)"?\s*\(')
# Keywords, and the functions that ORMs use most. Any other function may write.
_HARMLESS = re.compile(
    "SELECT|FROM|JOIN|ON|WHERE|HAVING|BY|AND|OR|NOT|IN|ANY|EXISTS|WHEN|THEN|ELSE|OVER|FILTER"
    "|CAST|COALESCE|COUNT|SUM|AVG|MIN|MAX|LOWER|UPPER",
    re.IGNORECASE,
)


def may_write(statement: object) -> bool:
    """Returns False only for a savepoint's statements, and for a SELECT that plainly only reads."""
    if not isinstance(statement, str):
        return True
    if _SELECT.match(statement):
        return not all(map(_HARMLESS.fullmatch, _BEFORE_BRACKET.findall(statement)))
    return not SAVEPOINT.match(statement)
