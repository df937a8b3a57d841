"""A Flask app whose inline task and whose step both write with Flask-SQLAlchemy."""

import flask
import sqlalchemy as sa
from celery import Task, signature
from flask_sqlalchemy import SQLAlchemy

from celery_sagas import Context, Flow, Message, workflow

db = SQLAlchemy()


class Line(db.Model):
    text = sa.Column(sa.String(100), primary_key=True)


class Write(Message):
    key: str


def add(ctx: Context, text: str) -> None:
    db.session.add(Line(text=f"step {text} {sorted(flask.g)}"))


@workflow(key="key")
async def writing(flow: Flow, message: Write) -> None:
    for text, inline in ("a", True), ("b", True), ("c", False):
        await flow.step(add, await flow.call(signature("write", [text]), inline=inline))


def register(sagas, app):
    web = flask.Flask("lines")
    web.config["SQLALCHEMY_DATABASE_URI"] = app.conf.sagas_database_url
    db.init_app(web)

    class InContext(Task):
        def __call__(self, *args, **kwargs):
            with web.app_context():
                return self.run(*args, **kwargs)

    app.Task = InContext
    web.extensions["celery"] = app
    sagas.init_app(web)
    sagas.register(writing)

    @app.task(name="write", bind=True, shared=False)
    def write(self, text):
        way = "by broker" if "delivery_mode" in self.request.properties else "inline"
        db.session.add(Line(text=f"task {text} {way} {sorted(flask.g)}"))
        db.session.commit()
        flask.g.left_behind = text
        return text
