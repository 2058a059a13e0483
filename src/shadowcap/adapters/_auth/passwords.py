"""Hooks for password hashers. A replayed login has placeholders for the password and the stored hash."""

from types import ModuleType
from typing import Any

from shadowcap._runtime.patching import Hook
from shadowcap.adapters._auth.base import Signer, Verifier, hook_module


def create_hooks() -> list[Hook]:
    return [
        hook_module("argon2", _patch_argon2, "PasswordHasher.hash", "PasswordHasher.verify"),
        hook_module("bcrypt", _patch_bcrypt, "hashpw", "checkpw"),
        hook_module(
            "passlib.context",
            lambda library: _patch_hasher_class("passlib", library.CryptContext),
            "CryptContext.hash",
            "CryptContext.verify",
            "CryptContext.verify_and_update",
        ),
        hook_module(
            "pwdlib",
            lambda library: _patch_hasher_class("pwdlib", library.PasswordHash),
            "PasswordHash.hash",
            "PasswordHash.verify",
            "PasswordHash.verify_and_update",
        ),
        hook_module("werkzeug.security", _patch_werkzeug, "generate_password_hash", "check_password_hash"),
    ]


def _select_password_and_hash(password: object, hashed_password: object) -> dict[str, object]:
    return {"password": password, "password_hash": hashed_password}


def _select_hash_arguments(
    _: object, password: object = None, *args: object, secret: object = None, **kwargs: object
) -> dict[str, object]:
    return {"password": password or secret}


def _select_verify_arguments(
    _: object,
    password: object = None,
    hash: object = None,
    *args: object,
    secret: object = None,
    **kwargs: object,
) -> dict[str, object]:
    return _select_password_and_hash(password or secret, hash)


def _patch_hasher_class(resource: str, owner: type) -> list[Hook]:
    """Return the hooks for `owner`, a hasher class with the interface of passlib's `CryptContext`."""
    return [
        Signer(resource, "hash", _select_hash_arguments).patch_attribute(owner, "hash"),
        Verifier(resource, "verify", _select_verify_arguments).patch_attribute(owner, "verify"),
        _RehashingVerifier(resource, "verify_and_update", _select_verify_arguments).patch_attribute(
            owner, "verify_and_update"
        ),
    ]


def _patch_argon2(library: ModuleType) -> list[Hook]:
    owner = library.PasswordHasher
    rehash_verifier = Verifier("argon2", "needs_rehash", lambda _, hash: {"password_hash": hash})
    return [
        Signer("argon2", "hash", _select_hash_arguments).patch_attribute(owner, "hash"),
        Verifier(
            "argon2", "verify", lambda _, hash, password: _select_password_and_hash(password, hash)
        ).patch_attribute(owner, "verify"),
        rehash_verifier.patch_attribute(owner, "check_needs_rehash"),
    ]


def _patch_bcrypt(library: Any) -> list[Hook]:
    return [
        Signer("bcrypt", "hash", lambda password, salt: {"password": password}).patch_attribute(
            library, "hashpw"
        ),
        Verifier("bcrypt", "verify", _select_password_and_hash).patch_attribute(library, "checkpw"),
    ]


def _patch_werkzeug(security: ModuleType) -> list[Hook]:
    def select_hash_arguments(
        password: object, method: object = None, salt_length: object = None
    ) -> dict[str, object]:
        return {"password": password, "method": method}

    verifier = Verifier(
        "werkzeug", "verify", lambda pwhash, password: _select_password_and_hash(password, pwhash)
    )
    return [
        Signer("werkzeug", "hash", select_hash_arguments).patch_function(security.generate_password_hash),
        verifier.patch_function(security.check_password_hash),
    ]


class _RehashingVerifier(Verifier):
    """Records `verify_and_update`, which returns whether the password matches, and a new hash or None."""

    def encode_result(self, result: tuple[bool, str | None]) -> object:
        return {"verified": result[0], "password_hash": result[1]}

    def decode_result(self, stored: dict[str, object]) -> object:
        return stored["verified"], stored["password_hash"]
