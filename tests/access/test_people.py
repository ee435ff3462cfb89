from django.contrib.auth.models import User


def test_an_operator_may_delete_anybody_else(operator):
    me, other = User.objects.get(username="operator"), User.objects.create_superuser("other")
    assert operator.post(f"/admin/auth/user/{me.pk}/delete/", {"post": "yes"}).status_code == 403
    together = {"action": "delete_selected", "_selected_action": [me.pk, other.pk], "post": "yes"}
    assert operator.post("/admin/auth/user/", together).status_code == 403
    assert operator.post(f"/admin/auth/user/{other.pk}/delete/", {"post": "yes"}).status_code == 302
    assert list(User.objects.all()) == [me]
