from flask_sqlalchemy import SQLAlchemy

from celery_sagas import Sagas

db = SQLAlchemy()
sagas = Sagas()
