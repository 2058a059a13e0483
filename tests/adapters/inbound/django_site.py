"""A Django project in one file. It configures Django, so only a process of its own imports it."""

import os

import django
from django.conf import settings

settings.configure(
    SECRET_KEY=os.environ["SITE_SIGNS_WITH"],
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    INSTALLED_APPS=[f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    AUTH_PASSWORD_VALIDATORS=[{"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"}],
)
django.setup()

from django.contrib import auth, messages  # noqa: E402
from django.contrib.auth.forms import AuthenticationForm, UserChangeForm, UserCreationForm  # noqa: E402
from django.contrib.auth.tokens import default_token_generator  # noqa: E402
from django.core.handlers.asgi import ASGIHandler  # noqa: E402
from django.core.handlers.wsgi import WSGIHandler  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.http import HttpResponse, JsonResponse  # noqa: E402
from django.middleware.csrf import get_token  # noqa: E402
from django.urls import path  # noqa: E402


def form(request):
    return HttpResponse(f'<input name="csrfmiddlewaretoken" value="{get_token(request)}">')


def join(request):
    form = UserCreationForm(request.POST)
    return JsonResponse({"joined": form.save().username} if form.is_valid() else {"refused": [*form.errors]})


def login(request):
    form = AuthenticationForm(request, request.POST)
    if not form.is_valid():
        return HttpResponse(status=401)
    auth.login(request, form.get_user())
    request.session["refresh_token"] = request.POST["refresh_token"]
    messages.info(request, "Welcome")
    return JsonResponse({"link": f"/django/reset/{default_token_generator.make_token(request.user)}"})


def me(request):
    return JsonResponse(
        {"user": str(request.user), "news": [str(message) for message in messages.get_messages(request)]}
    )


def account(request):
    return HttpResponse(str(UserChangeForm(instance=request.user)["password"]))


def broken(request):
    raise KeyError("total")


def reset(request, token):
    return JsonResponse({"valid": default_token_generator.check_token(request.user, token)})


def logout(request):
    auth.logout(request)
    return HttpResponse()


urlpatterns = [
    path(f"django/{view.__name__}", view) for view in (form, join, login, me, account, broken, logout)
]
urlpatterns.append(path("django/reset/<token>", reset))
asgi_app, wsgi_app = ASGIHandler(), WSGIHandler()

if __name__ == "__main__":
    call_command("migrate", verbosity=0)
