"""The `-A` target of a Site's workers and commands."""

import json
import os

from tests.support.building import SITE_VARIABLE, build

app, sagas = build(**json.loads(os.environ[SITE_VARIABLE]))
app.set_current()
app.set_default()
