"""Imported by a worker to put its clock ten minutes ahead."""

import time

import time_machine

time_machine.travel(time.time() + 600).start()
