from django.db import migrations

from celery_sagas.contrib.django.upgrading import UpgradeSagaTables


class Migration(migrations.Migration):  # type: ignore[misc]
    atomic = False
    dependencies = [("celery_sagas", "0003_saga_tables")]
    operations = [UpgradeSagaTables()]
