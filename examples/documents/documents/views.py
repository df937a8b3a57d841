import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from uuid import UUID, uuid4

from django import forms
from django.core.files.storage import default_storage
from django.http import Http404, HttpRequest, HttpResponse, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET, require_POST

from celery_sagas import ChangeRejected, Handle, NotFound
from celery_sagas.contrib.django import sagas
from documents.sagas import Reviewed, publish_document


class UploadForm(forms.Form):
    file = forms.FileField(label="Text file")


def upload(request: HttpRequest) -> HttpResponse:
    form = UploadForm(request.POST, request.FILES) if request.method == "POST" else UploadForm()
    if form.is_valid():
        file = form.cleaned_data["file"]
        name = default_storage.save(f"uploads/{uuid4()}.txt", file)
        handle = publish_document.delay(name, title=file.name)
        return redirect("show", handle.id)
    waiting = sagas.find(publish_document, stage="review")
    return render(request, "documents/upload.html", {"form": form, "waiting": waiting})


@require_GET
def show(request: HttpRequest, id: UUID) -> HttpResponse:
    return render(request, "documents/show.html", {"id": _handle_or_404(id).id})


@require_GET
def events(request: HttpRequest, id: UUID) -> StreamingHttpResponse:
    handle = _handle_or_404(id)

    def stream() -> Iterator[str]:
        # The browser connects again after the timeout, so a closed tab keeps no thread for long.
        for update in handle.watch(timeout=60):
            yield f"data: {json.dumps(asdict(update) | {'ready': update.ready})}\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(stream(), content_type="text/event-stream", headers=headers)


@require_POST
def review(request: HttpRequest, id: UUID) -> HttpResponse:
    handle = _handle_or_404(id)
    if handle.status == "live" and handle.fields.get("stage") == "review":
        # With this id, only the first of two reviews counts.
        decision = Reviewed(is_approved="approve" in request.POST)
        handle.send(decision, message_id=f"review-{id}")
    return redirect("show", id)


@require_POST
def cancel(request: HttpRequest, id: UUID) -> HttpResponse:
    with suppress(ChangeRejected):  # It has ended meanwhile, which its page will show.
        _handle_or_404(id).abort("It was cancelled.")
    return redirect("show", id)


def _handle_or_404(id: UUID) -> Handle[list[str]]:
    handle = publish_document.handle(id=str(id))
    try:
        handle.ready()
    except NotFound:
        raise Http404("There is no such document.") from None
    return handle
