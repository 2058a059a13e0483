"""The "verifiers" adapter, which records token verifiers, signers and password hashers as ports.

A replayed request has placeholders instead of credentials, which a real verifier would reject.
"""

from shadowcap._runtime.patching import Hook
from shadowcap.adapters._auth import django, frameworks, itsdangerous, passwords, pyjwt


def create_hooks() -> list[Hook]:
    return [
        *pyjwt.create_hooks(),
        *itsdangerous.create_hooks(),
        *django.create_hooks(),
        *passwords.create_hooks(),
        *frameworks.create_hooks(),
    ]
