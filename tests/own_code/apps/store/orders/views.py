from django.conf import settings
from django.core.cache import cache
from django.db import transaction
from django.http import JsonResponse
from rest_framework import serializers, views
from rest_framework.response import Response

from .models import Order, saved_keys


def make_greeting_middleware(get_response):
    def add_greeting(request):
        response = get_response(request)
        response["Greeting"] = settings.GREETING
        return response

    return add_greeting


class OrderSerializer(serializers.ModelSerializer):
    class Meta:
        model = Order
        fields = ["key"]


class OrderView(views.APIView):
    def post(self, request):
        serializer = OrderSerializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        if not Order.objects.filter(**serializer.validated_data).exists():
            with transaction.atomic():
                serializer.save()
        return Response(saved_keys, 201)


def increment_visits(request):
    cache.add("visits", 0)
    return JsonResponse({"visits": cache.incr("visits")})


async def count_orders(request):
    return JsonResponse({"orders": await Order.objects.acount()})
