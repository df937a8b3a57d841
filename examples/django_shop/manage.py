"""A shop that holds stock for an order until it is paid, or until 15 minutes have passed.

Run `python manage.py migrate`, `python manage.py runserver` and `celery -A shop worker` here.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line(sys.argv)
