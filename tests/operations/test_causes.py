import pytest

from celery_sagas.failed.causes import Failure, kind_of
from celery_sagas.operations.passwords import masked
from tests.operations.desk import DUE

TASK = "The task {} failed. Retrying runs it again; discarding skips it.\n{}\n\nTraceback"


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("KeyError: invoice A-17 is 3.5 days late", "KeyError: invoice B-200 is 9 days late", True),
        ("Bounce: ann@example.com", "Bounce: bob@example.org", True),
        ("It waited for A-1, in vain.", "It waited for A-2, in vain.", True),
        ("OSError: down\n\nat line 1", "OSError: down\n\nat another place", True),
        (TASK.format("s3", "OSError: no A-1"), TASK.format("s3", "OSError: no A-2"), True),
        (TASK.format("s3", "OSError: down"), TASK.format("s3", "KeyError: down"), False),
        (TASK.format("step1", "OSError: down"), TASK.format("step2", "OSError: down"), False),
        ("KeyError: 'customer'", "KeyError: 'amount'", False),
        ("S3Error: gone", "EC2Error: gone", False),
        ("HTTPError: 404 Client Error", "HTTPError: 429 Client Error", False),
        ("Refused: got status 500", "Refused: got status 403", False),
    ],
)
def test_failures_are_of_one_kind_if_only_their_ids_and_numbers_differ(one, other, alike):
    first, second = (kind_of(Failure(DUE, 1, "Charge", None, error)) for error in (one, other))
    assert (first == second) == alike


def test_a_password_in_a_printed_dict_is_masked():
    text = """{'user': 'app', 'password': 'a"b\\'c', "pwd":"x y"}"""
    assert masked(text) == """{'user': 'app', 'password': '***', "pwd":"***"}"""
