"""Show sagas and their timeouts on a real Celery worker, with no server and no project."""

import argparse
import signal
import sys

from click import ClickException

from celery_sagas.demo.console import console_scene
from celery_sagas.demo.stage import open_stage
from celery_sagas.demo.story import CHECKOUT_SCENES, SCENES
from celery_sagas.testing.waiting import WaitTimeout
from celery_sagas.testing.workers import WorkerExited


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m celery_sagas.demo", description=__doc__)
    parser.add_argument("--console", action="store_true", help="then stay open, with a web console")
    parser.add_argument("--port", type=int, default=8765, help="the console's; 0 picks a free one")
    options = parser.parse_args()
    # Unwind on these as on Ctrl-C, so that the worker and its folder go too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        scenes = [*CHECKOUT_SCENES, console_scene(options.port)] if options.console else SCENES
        print("Starting a Celery worker. Its database and its broker are SQLite files.", flush=True)
        with open_stage() as stage:
            for scene in scenes:
                scene(stage)
    except KeyboardInterrupt:
        sys.exit(130)
    except (ClickException, WaitTimeout, WorkerExited) as error:
        sys.exit(f"The demo could not go on. {error}")
    print("\nThe worker is stopped and its files are deleted.")


if __name__ == "__main__":
    main()
