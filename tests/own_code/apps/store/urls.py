from django.contrib import admin
from django.urls import path

from .orders import views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("orders", views.OrderView.as_view()),
    path("visits", views.increment_visits),
    path("count", views.count_orders),
    path("error", lambda request: 1 / 0),
]
