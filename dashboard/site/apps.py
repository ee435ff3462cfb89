"""Makes Django's admin use whywait's own `Site`."""

from django.contrib.admin import apps


class Admin(apps.AdminConfig):
    default_site = "dashboard.site.admin.Site"
