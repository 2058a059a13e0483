"""Django's sessions, CSRF tokens, passwords, reset tokens and error pages."""

import contextlib
import os
import re
import tempfile

from werkzeug.test import Client

from shadowcap.adapters.wsgi import ShadowcapMiddleware

EXCEPTIONS = {
    "sqlite3.Connection.create_*": ("arguments", "the SQL adapter wraps the functions that Django registers"),
    "django.contrib.auth.hashers.check_password": ("arguments", "Django 4.2's setter is called afterwards"),
}


@contextlib.contextmanager
def start_services():
    os.environ["SITE_SIGNS_WITH"] = "a-signing-key"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        from tests.adapters.inbound import django_site

        django_site.call_command("migrate", verbosity=0)
        django_site.auth.get_user_model().objects.create_user("ada", password="hunter2+pw")
        yield django_site


def exercise_requests(site):
    client = Client(ShadowcapMiddleware(site.wsgi_app))
    token = re.search('value="(.*)"', client.get("/django/form", buffered=True).text)[1]
    form = {"username": "ada", "password": "hunter2+pw", "refresh_token": "r", "csrfmiddlewaretoken": token}
    link = client.post("/django/login", data=form, buffered=True).json["link"]
    paths = [link, "/django/me", "/django/account", "/django/broken"]
    return [client.get(path, buffered=True).status for path in paths]


def exercise_functions(site):
    from django.contrib.auth import hashers, password_validation
    from django.test import RequestFactory
    from django.views.debug import technical_500_response

    user = site.auth.get_user_model().objects.get()
    page = technical_500_response(RequestFactory().get("/"), KeyError, KeyError(), None, status_code=400)
    return [
        page.status_code,
        list(user.get_session_auth_fallback_hash()),
        password_validation.validate_password("long enough", user=user),
        hashers.check_password("hunter2", encoded=hashers.make_password(password="hunter2")),
    ]
