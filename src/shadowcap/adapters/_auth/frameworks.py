"""Hooks for the route and the handled exception of a request, which Django and Flask hide from middleware."""

import sys
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._runtime.context import CallContext, current_context
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._auth.base import LibraryFunction, get_exchange, hook_module

if TYPE_CHECKING:
    from shadowcap.adapters.inbound.exchange import InboundExchange


def create_hooks() -> list[Hook]:
    return [
        hook_module("django.core.handlers.base", _patch_django_routes, "BaseHandler.get_response"),
        hook_module("django.core.handlers.exception", _patch_django_errors, "response_for_exception"),
        hook_module("django.views.debug", _patch_django_debug_page, "technical_500_response"),
        hook_module("flask", _patch_flask_errors, "Flask.full_dispatch_request"),
    ]


def _get_current_exchange() -> "InboundExchange | None":
    context = current_context.get()
    return get_exchange(context) if type(context) is CallContext else None


def _patch_django_routes(handlers: ModuleType) -> list[Hook]:
    def make_wrapper(original: LibraryFunction) -> LibraryFunction:
        @wraps(original)
        def resolve_request(*args: object, **kwargs: object) -> object:
            match = original(*args, **kwargs)
            if exchange := _get_current_exchange():
                exchange.route = f"/{match.route}"
            return match

        return resolve_request

    return [patch(handlers.BaseHandler, "resolve_request", make_wrapper)]


def _patch_django_errors(errors: ModuleType) -> list[Hook]:
    return [patch(errors, "handle_uncaught_exception", _wrap_error_handler)]


def _patch_django_debug_page(debug: ModuleType) -> list[Hook]:
    """Record the exception behind Django's debug page, which also serves status 400 for suspicious input."""

    def render_page(original: LibraryFunction, /, *args: Any, **kwargs: Any) -> object:
        exchange, error = _get_current_exchange(), args[2] if len(args) > 2 else kwargs.get("exc_value")
        if exchange and error is not None and exchange.context.engine.format_version > 1:
            exchange.record_error_page(error)
        return original(*args, **kwargs)

    return [patch_code(debug.technical_500_response, render_page)]


def _patch_flask_errors(flask: ModuleType) -> list[Hook]:
    return [patch(flask.Flask, "handle_exception", _wrap_error_handler)]


def _wrap_error_handler(original: LibraryFunction) -> LibraryFunction:
    """Record the exception being handled when `original` renders an error page."""

    @wraps(original)
    def handle_exception(*args: object, **kwargs: object) -> object:
        if (exchange := _get_current_exchange()) and (error := sys.exception()):
            exchange.record_error_page(error)
        return original(*args, **kwargs)

    return handle_exception
