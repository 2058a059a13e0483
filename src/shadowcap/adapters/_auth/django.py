"""Hooks for Django's signing, session hashes, CSRF tokens, passwords and password reset tokens."""

import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import ModuleType
from typing import Any

from shadowcap._instrumentation.native_patch import patch_code
from shadowcap._runtime.patching import Hook, patch
from shadowcap.adapters._auth.base import Signer, Unsigner, Verifier, hook_module, parse_payload


def create_hooks() -> list[Hook]:
    return [
        hook_module("django.core.signing", _patch_signing, "Signer.sign", "Signer.unsign"),
        hook_module("django.middleware.csrf", _patch_csrf, "CsrfViewMiddleware.process_view"),
        hook_module(
            "django.contrib.auth.base_user", _patch_session_hash, "AbstractBaseUser.get_session_auth_hash"
        ),
        hook_module("django.contrib.auth.hashers", _patch_hashers, "check_password", "make_password"),
        hook_module(
            "django.contrib.auth.password_validation", _patch_password_validation, "validate_password"
        ),
        hook_module("django.contrib.auth.forms", _patch_password_widget, "ReadOnlyPasswordHashWidget.render"),
        hook_module(
            "django.contrib.auth.tokens",
            _patch_reset_tokens,
            "PasswordResetTokenGenerator.make_token",
            "PasswordResetTokenGenerator.check_token",
        ),
    ]


def _patch_signing(signing: ModuleType) -> list[Hook]:
    def select_sign_arguments(signer: Any, value: object) -> dict[str, object]:
        return {"value": parse_payload(value), "salt": signer.salt}

    def select_unsign_arguments(
        signer: Any, value: object = None, max_age: object = None, signed_value: object = None
    ) -> dict[str, object]:
        return {"token": signed_value or value, "salt": signer.salt, "max_age": max_age}

    sign = Signer("django", "sign", select_sign_arguments)
    unsign = Unsigner("django", "unsign", select_unsign_arguments)
    signer_classes = (signing.Signer, signing.TimestampSigner)
    return [
        hook
        for signer_class in signer_classes
        for hook in (
            sign.patch_attribute(signer_class, "sign"),
            unsign.patch_attribute(signer_class, "unsign"),
        )
    ]


def _patch_csrf(csrf: ModuleType) -> list[Hook]:
    def select_match_arguments(request_csrf_token: str, csrf_secret: str) -> dict[str, object]:
        return {"token": request_csrf_token, "secret": csrf_secret}

    format_verifier = Verifier("django", "csrf_format", lambda token: {"token": token})
    mask_signer = Signer("django", "csrf_mask", lambda secret: {"secret": secret})
    return [
        format_verifier.patch_function(csrf._check_token_format),
        mask_signer.patch_function(csrf._mask_cipher_secret),
        Verifier("django", "csrf_match", select_match_arguments).patch_function(csrf._does_token_match),
    ]


def _patch_session_hash(base_user: ModuleType) -> list[Hook]:
    def select_user(user: Any) -> dict[str, object]:
        return {"user": user.pk}

    hash_signer = _UserSigner("django", "session_hash", select_user)
    fallback_signer = _UserSigner("django", "session_fallback_hashes", select_user)
    fallback_method = "get_session_auth_fallback_hash"  # the number of hashes depends on the settings

    def make_wrapper(original: Callable[..., Iterator[str]]) -> Callable[..., Iterator[str]]:
        def list_hashes(*args: object, **kwargs: object) -> list[str]:
            return list(original(*args, **kwargs))

        return wraps(original)(lambda *args, **kwargs: iter(fallback_signer(list_hashes, *args, **kwargs)))

    owner = base_user.AbstractBaseUser
    return [
        hash_signer.patch_attribute(owner, "get_session_auth_hash"),
        patch(owner, fallback_method, make_wrapper),
    ]


def _patch_hashers(hashers: ModuleType) -> list[Hook]:
    def select_verify_arguments(
        password: object, encoded: object, preferred: object = None
    ) -> dict[str, object]:
        return {"password": password, "password_hash": encoded}

    def select_make_arguments(
        password: object, salt: object = None, hasher: object = "default"
    ) -> dict[str, object]:
        return {"password": password, "hasher": getattr(hasher, "algorithm", hasher)}

    usable_verifier = Verifier("django", "password_is_usable", lambda encoded: {"password_hash": encoded})
    verifier = Verifier("django", "verify_password", select_verify_arguments)
    return [
        verifier.patch_function(hashers.verify_password)
        if hasattr(hashers, "verify_password")
        else patch_code(hashers.check_password, partial(_check_password, verifier)),
        Signer("django", "make_password", select_make_arguments).patch_function(hashers.make_password),
        usable_verifier.patch_function(hashers.is_password_usable),
    ]


def _check_password(verifier: Verifier, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    """Record Django 4.2's `check_password` as the `verify_password` that Django 5.0 split from it.

    Its last step calls `setter`, which saves an upgraded hash. That call is deferred until the port has
    returned, so that its SQL is recorded and it also runs on replay.
    """
    setter = args[2] if len(args) > 2 else kwargs.get("setter")
    password = args[0] if args else kwargs.get("password")
    encoded = args[1] if len(args) > 1 else kwargs.get("encoded")

    def verify_password(*_: object) -> tuple[bool, bool]:
        updates: list[object] = []
        if not setter:
            is_correct = original(*args, **kwargs)
        elif len(args) > 2:
            is_correct = original(*args[:2], updates.append, *args[3:], **kwargs)
        else:
            is_correct = original(*args, **kwargs | {"setter": updates.append})
        return is_correct, bool(updates)

    is_correct, must_update = verifier(verify_password, password, encoded)
    if setter and is_correct and must_update:
        setter(password)
    return bool(is_correct)


def _patch_password_validation(validation: ModuleType) -> list[Hook]:
    validator = _PasswordValidator(
        "django", "validate_password", lambda password, *_, **__: {"password": password}
    )
    return [validator.patch_function(validation.validate_password)]


def _patch_password_widget(forms: ModuleType) -> list[Hook]:
    """Record the admin widget that summarizes a password hash, since it cannot parse a placeholder."""
    widget_verifier = _PasswordWidgetVerifier(
        "django", "password_summary", lambda _, name, value, *args, **kwargs: {"password_hash": value}
    )
    return [widget_verifier.patch_attribute(forms.ReadOnlyPasswordHashWidget, "render")]


def _patch_reset_tokens(tokens: ModuleType) -> list[Hook]:
    def select_make_arguments(generator: Any, user: object) -> dict[str, object]:
        return {"user": getattr(user, "pk", None), "salt": generator.key_salt}

    def select_check_arguments(generator: Any, user: object, token: object) -> dict[str, object]:
        return select_make_arguments(generator, user) | {"token": token}

    owner = tokens.PasswordResetTokenGenerator
    return [
        _UserSigner("django", "make_token", select_make_arguments).patch_attribute(owner, "make_token"),
        _UserVerifier("django", "check_token", select_check_arguments).patch_attribute(owner, "check_token"),
    ]


class _UserVerifier(Verifier):
    """A verifier that depends on the user's password hash, which is a placeholder in a replayed row."""

    can_run_live = False


class _UserSigner(_UserVerifier, Signer):
    """A signer that depends on the user's password hash."""


class _PasswordWidgetVerifier(Verifier):
    """Stores the widget's HTML as a plain string, and marks it as safe again on replay."""

    def encode_result(self, result: str) -> object:
        return str.__str__(result)  # converts a SafeString to str

    def decode_result(self, stored: str) -> object:
        return sys.modules["django.utils.safestring"].mark_safe(stored)


class _PasswordValidator(Verifier):
    """Stores a `ValidationError` as its messages and codes, since it has a cyclic reference to itself."""

    def encode_error(self, error: Exception) -> Exception:
        if not hasattr(error, "error_list"):
            return error
        return _PasswordValidationError([[member.messages[0], member.code] for member in error.error_list])

    def decode_error(self, stored: Exception) -> Any:
        if type(stored) is not _PasswordValidationError:
            return stored
        error_class = sys.modules["django.core.exceptions"].ValidationError
        return error_class([error_class(message, code) for message, code in stored.args[0]])


class _PasswordValidationError(Exception):
    """The stored form of a `ValidationError`: one argument that lists [message, code] pairs."""
