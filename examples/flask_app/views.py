from flask import Blueprint, request
from flask.typing import ResponseReturnValue
from sqlalchemy.exc import IntegrityError

from examples.flask_app.extensions import db, sagas
from examples.flask_app.trials import Account, SignedUp, Subscribed

accounts = Blueprint("accounts", __name__, url_prefix="/accounts")


@accounts.post("/")
def sign_up() -> ResponseReturnValue:
    account = Account(email=request.form["email"].strip().lower())
    db.session.add(account)
    try:
        db.session.flush()
    except IntegrityError:
        return {"email": "This address already has an account."}, 409
    sagas.send(SignedUp(account_id=account.id), session=db.session)
    db.session.commit()
    return {"id": account.id}, 201


@accounts.post("/<int:account_id>/subscribe")
def subscribe(account_id: int) -> ResponseReturnValue:
    sagas.send(Subscribed(account_id=db.get_or_404(Account, account_id).id))
    return {}, 202


@accounts.get("/<int:account_id>")
def show(account_id: int) -> ResponseReturnValue:
    return {"plan": db.get_or_404(Account, account_id).plan}
