from examples.flask_app import create_app

app = create_app().extensions["celery"]
