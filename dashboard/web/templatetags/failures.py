"""Lets templates show a failure's log in its colours."""

from django import template

from dashboard.web.ansi import coloured

register = template.Library()
register.filter("coloured", coloured)
