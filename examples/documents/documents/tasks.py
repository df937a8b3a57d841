"""Plain Celery tasks. They pass the names of files, and each is safe to run twice."""

import json
import re
import time
from collections import Counter

from celery import Task, shared_task
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage

from celery_sagas import cancelled

LINES_ON_A_PAGE = 40


@shared_task
def count_pages(upload: str) -> int:
    return len(_pages(upload))


@shared_task(bind=True)
def find_keywords(self: Task, upload: str) -> list[str]:
    pages, words = _pages(upload), Counter[str]()
    for number, page in enumerate(pages, 1):
        if cancelled():
            break
        self.update_state(state="READING", meta={"page": number, "pages": len(pages)})
        words.update(re.findall(r"\w{5,30}", page.lower()))
        time.sleep(0.3)  # This stands for slow work, such as a call to a language model.
    return [word for word, _ in words.most_common(5)]


@shared_task
def add_to_library(upload: str, title: str, keywords: list[str]) -> None:
    card = {"file": upload, "title": title, "keywords": keywords}
    default_storage.delete(_card_of(upload))
    default_storage.save(_card_of(upload), ContentFile(json.dumps(card).encode()))


@shared_task
def withdraw(upload: str) -> None:
    default_storage.delete(_card_of(upload))
    default_storage.delete(upload)


def _card_of(upload: str) -> str:
    return f"library/{upload.removeprefix('uploads/')}.json"


def _pages(upload: str) -> list[str]:
    with default_storage.open(upload) as file:
        lines = file.read().decode().splitlines()
    starts = range(0, len(lines), LINES_ON_A_PAGE)
    return ["\n".join(lines[start : start + LINES_ON_A_PAGE]) for start in starts]
