"""Free trials that end after 14 days, unless the customer subscribes first.

From the repository's root:

    flask --app examples.flask_app init-db
    flask --app examples.flask_app run
    celery -A examples.flask_app.worker worker
"""

from typing import Any

from celery import Celery, Task
from flask import Flask

from examples.flask_app.extensions import db, sagas
from examples.flask_app.trials import Trial
from examples.flask_app.views import accounts

sagas.register(Trial)


def create_app() -> Flask:
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///trials.sqlite3"
    app.config["CELERY"] = {"broker_url": "redis://localhost", "sagas_endpoint": "trials"}
    app.config.from_prefixed_env()
    db.init_app(app)
    create_celery(app)
    sagas.init_app(app)
    app.register_blueprint(accounts)

    @app.cli.command()
    def init_db() -> None:
        db.create_all()
        sagas.migrate()

    return app


def create_celery(app: Flask) -> None:
    class InAppContext(Task):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with app.app_context():
                return self.run(*args, **kwargs)

    celery = app.extensions["celery"] = Celery(app.name, task_cls=InAppContext)
    celery.config_from_object(app.config["CELERY"])
    celery.set_default()
