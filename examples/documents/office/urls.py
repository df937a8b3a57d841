from django.urls import path
from documents import views

urlpatterns = [
    path("", views.upload, name="upload"),
    path("documents/<uuid:id>/", views.show, name="show"),
    path("documents/<uuid:id>/events/", views.events, name="events"),
    path("documents/<uuid:id>/review/", views.review, name="review"),
    path("documents/<uuid:id>/cancel/", views.cancel, name="cancel"),
]
