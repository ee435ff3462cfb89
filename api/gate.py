from django.urls import URLPattern

urlpatterns: list[URLPattern] = []
asgi_routes: list[URLPattern] = []
