"""One console for many endpoints, fed by their reports. It needs the extra `console`."""

from celery_sagas.admin.monitor.app import create_monitor_console
from celery_sagas.admin.monitor.service import Monitor

__all__ = ["Monitor", "create_monitor_console"]
