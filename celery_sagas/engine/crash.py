"""Another name for ``celery_sagas.core.crash``: the same module, so that setting its hook works."""

import sys

from celery_sagas.core import crash

sys.modules[__name__] = crash
