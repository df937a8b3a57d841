from django.db import migrations, models


def stock_the_shelf(apps, schema_editor):
    products = apps.get_model("orders", "Product").objects
    products.using(schema_editor.connection.alias).create(name="teapot", stock=2)


def primary_key():
    return models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    initial = True
    operations = [
        migrations.CreateModel(
            "Product",
            [
                ("id", primary_key()),
                ("name", models.CharField(max_length=100, unique=True)),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                ("id", primary_key()),
                ("product", models.ForeignKey("orders.product", on_delete=models.PROTECT)),
                ("email", models.EmailField()),
                ("status", models.CharField(max_length=20, default="unpaid")),
            ],
        ),
        migrations.RunPython(stock_the_shelf, migrations.RunPython.noop),
    ]
