from tests.adapters.inbound.auth_apps import DUMMY_SIGNING_KEY, SIGNING_KEY
from tests.adapters.inbound.support import read_stored_bytes

SCRIPT = """
import sys, shadowcap
from tests.adapters.inbound import django_site
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from shadowcap.adapters.wsgi import ShadowcapMiddleware
from werkzeug.test import Client as Browser

call_command("migrate", verbosity=0)
User.objects.all().delete()
user = User.objects.create_user("ada", password="hunter2+pw", pk=1)
browser = Browser(ShadowcapMiddleware(django_site.wsgi_app))
with getattr(shadowcap, sys.argv[1])("test.scap"):
    shortcut = Client()
    shortcut.force_login(user)
    print(*(shortcut.login(username="ada", password=password) for password in ("wrong", "hunter2+pw")))
    print(shortcut.get("/django/me").json())
    browser.set_cookie("sessionid", shortcut.cookies["sessionid"].value)
    print(browser.get("/django/me", buffered=True).json)
    token = browser.get("/django/form", buffered=True).text.split('"')[3]
    login = {"username": "ada", "password": "hunter2+pw", "refresh_token": "r", "csrfmiddlewaretoken": token}
    link = browser.post("/django/login", data=login, buffered=True).json["link"]
    print(browser.get(link, buffered=True).json, browser.get("/django/me", buffered=True).json)
"""


def test_client_login_and_form_login_replay_with_a_dummy_key(run_python):
    live = run_python(SCRIPT, "record", SITE_SIGNS_WITH=SIGNING_KEY).stdout
    assert "False True\n{'user': 'ada'" in live
    assert "{'valid': True} {'user': 'ada', 'news': ['Welcome']}" in live
    assert run_python(SCRIPT, "replay", SITE_SIGNS_WITH=DUMMY_SIGNING_KEY).stdout == live


VALIDATION_SCRIPT = """
import sys, shadowcap
from tests.adapters.inbound import django_site
from django.contrib.auth import password_validation
from django.core.exceptions import ValidationError
from shadowcap.adapters._auth.django import _PasswordValidationError

if sys.argv[1] == "record":  # write the class name that format 1 journals contain
    _PasswordValidationError.__module__ = "shadowcap.adapters.verifiers.django"
    _PasswordValidationError.__qualname__ = "_Refused"
with getattr(shadowcap, sys.argv[1])("test.scap"):
    try:
        password_validation.validate_password(sys.argv[2])
    except ValidationError as error:
        print([member.code for member in error.error_list])
"""


def test_a_validation_error_stored_under_its_format_1_name_replays(run_python, tmp_path):
    live = run_python(VALIDATION_SCRIPT, "record", "short", SITE_SIGNS_WITH=SIGNING_KEY).stdout
    assert live == "['password_too_short']\n"
    assert b"verifiers.django/_Refused" in read_stored_bytes(tmp_path / "test.scap")
    # A placeholder keeps the real validator from running, so the error must come from the journal.
    replayed = run_python(
        VALIDATION_SCRIPT, "replay", "shadowcap-any-000000001", SITE_SIGNS_WITH=DUMMY_SIGNING_KEY
    )
    assert replayed.stdout == live
