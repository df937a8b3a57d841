"""An import path that programs may use. The code is in ``celery_sagas.core``."""
