from celery import shared_task
from django.core.mail import send_mail

from orders.models import Order


@shared_task
def tell_customer(number: int, news: str) -> None:
    order = Order.objects.get(pk=number)
    send_mail(f"Order {number} {news}", "", "shop@example.com", [order.email])
