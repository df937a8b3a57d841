from django.db import migrations

from celery_sagas.contrib.django.upgrading import UpgradeSagaTables


class Migration(migrations.Migration):  # type: ignore[misc]
    atomic = False
    operations = [UpgradeSagaTables()]
