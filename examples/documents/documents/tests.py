"""Run these with `python manage.py test`. They need no broker and no worker."""

from datetime import timedelta

from django.core.files.storage import default_storage
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import TestCase, override_settings

from celery_sagas.contrib.django.testing import SagaTestMixin
from documents import tasks
from documents.sagas import publish_document

STORAGES = {
    "default": {"BACKEND": "django.core.files.storage.InMemoryStorage"},
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}


@override_settings(STORAGES=STORAGES)
class PipelineTests(SagaTestMixin, TestCase):
    def upload(self, content):
        for task in (tasks.count_pages, tasks.find_keywords, tasks.add_to_library, tasks.withdraw):
            self.harness.stub(task, returns=task, after=1)
        file = SimpleUploadedFile("minutes.txt", content)
        self.page = self.client.post("/", {"file": file}).url
        return publish_document.handle(id=self.page.split("/")[2])

    def test_each_page_is_reported_and_a_second_review_is_ignored(self):
        handle = self.upload(b"budget\n" * 50)
        pages = [each.meta["page"] for update in handle.watch(10) for each in update.progress]
        self.assertEqual(pages, [1, 2])
        self.client.post(f"{self.page}review/", {"approve": ""})
        self.client.post(f"{self.page}review/")
        self.assertEqual(handle.get(), ["budget"])

    def test_a_document_that_nobody_reviews_is_deleted(self):
        handle = self.upload(b"budget")
        before = len(default_storage.listdir("uploads")[1])
        self.harness.advance(timedelta(days=8))
        self.assertEqual(handle.status, "aborted")
        self.assertEqual(len(default_storage.listdir("uploads")[1]), before - 1)

    def test_a_file_that_is_not_text_is_refused(self):
        *_, last = self.upload(b"\xff").watch()
        self.assertEqual(last.error, "The file is not text in UTF-8.")
