"""Show sagas and their timeouts on a real Celery worker, with no server and no project."""

import argparse
import signal
import sys

from celery_sagas.demo.stage import open_stage
from celery_sagas.demo.story import SCENES
from celery_sagas.testing.waiting import WaitTimeout
from celery_sagas.testing.workers import WorkerExited


def main() -> None:
    argparse.ArgumentParser(prog="python -m celery_sagas.demo", description=__doc__).parse_args()
    # Unwind on these as on Ctrl-C, so that the worker and its folder go too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print("Starting a Celery worker. Its database and its broker are SQLite files.", flush=True)
    try:
        with open_stage() as stage:
            for scene in SCENES:
                scene(stage)
    except KeyboardInterrupt:
        sys.exit(130)
    except (WaitTimeout, WorkerExited) as error:
        sys.exit(f"The demo could not go on. {error}")
    print("\nThe worker is stopped and its files are deleted.")


if __name__ == "__main__":
    main()
