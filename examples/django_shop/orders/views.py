from django import forms
from django.db import transaction
from django.db.models import F
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_GET, require_POST

from celery_sagas.contrib.django import sagas
from orders.models import Order, Product
from orders.sagas import OrderPlaced, PaymentReceived


class OrderForm(forms.Form):
    product = forms.ModelChoiceField(Product.objects.all(), to_field_name="name")
    email = forms.EmailField()


@require_POST
@transaction.atomic
def place(request: HttpRequest) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = Order.objects.create(**form.cleaned_data)
    sagas.send(OrderPlaced(number=order.pk))
    if not Product.objects.filter(pk=order.product_id, stock__gt=0).update(stock=F("stock") - 1):
        # This takes back the message as well as the order.
        transaction.set_rollback(True)
        return JsonResponse({"product": ["Sold out."]}, status=409)
    return JsonResponse({"number": order.pk}, status=201)


@require_POST
def pay(request: HttpRequest, number: int) -> JsonResponse:
    order = get_object_or_404(Order, pk=number)
    # A payment provider may call twice. With this id the second call does nothing.
    sagas.send(PaymentReceived(number=order.pk), message_id=f"payment-{order.pk}")
    return JsonResponse({}, status=202)


@require_GET
def show(request: HttpRequest, number: int) -> JsonResponse:
    order = get_object_or_404(Order, pk=number)
    return JsonResponse({"status": order.status, "stock": order.product.stock})
