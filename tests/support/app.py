"""The `-A` target of a Site's workers and commands."""

import gc
import json
import os

from tests.support.building import SITE_VARIABLE, build

# Hundreds of processes start here, and collecting garbage would be a tenth of each start.
gc.disable()
app, sagas = build(**json.loads(os.environ[SITE_VARIABLE]))
app.set_current()
app.set_default()
gc.freeze()
gc.enable()
