"""Upload a text, watch its pages being read, and approve it or cancel. There is no model.

Run `python manage.py migrate`, `python manage.py runserver` and `celery -A office worker` here.
It has no login, so put your own in front of its views.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "office.settings")
    execute_from_command_line(sys.argv)
