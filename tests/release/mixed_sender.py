"""A web process of either version. It obeys each line of input, and answers with its side."""

import json
import sys

from tests.release import mixed_app
from tests.support.app import sagas


def obey(verb, fields, message_id):
    if verb == "migrate":
        sagas.migrate()
    elif verb == "retry":
        sagas.failed.retry(message_id)
    else:
        sagas.send(getattr(mixed_app, verb)(**fields), message_id=message_id)


if __name__ == "__main__":
    for line in sys.stdin:
        obey(*json.loads(line))
        print(mixed_app.side(), flush=True)
