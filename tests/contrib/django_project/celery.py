from celery import Celery

app = Celery("depot")
app.config_from_object("django.conf:settings", namespace="CELERY")
