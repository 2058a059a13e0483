"""Hooks for the itsdangerous signers, which its serializers and Flask and Starlette sessions use."""

from types import ModuleType
from typing import Any

from shadowcap._runtime.patching import Hook
from shadowcap.adapters._auth.base import Signer, Unsigner, hook_module, parse_payload


def create_hooks() -> list[Hook]:
    return [hook_module("itsdangerous", _patch_signers, "Signer.sign", "Signer.unsign")]


def _patch_signers(library: ModuleType) -> list[Hook]:
    sign = Signer("itsdangerous", "sign", _select_sign_arguments)
    unsign = Unsigner("itsdangerous", "unsign", _select_unsign_arguments)
    signer_classes = (library.Signer, library.TimestampSigner)
    return [
        hook
        for signer_class in signer_classes
        for hook in (
            sign.patch_attribute(signer_class, "sign"),
            unsign.patch_attribute(signer_class, "unsign"),
        )
    ]


def _select_sign_arguments(signer: Any, value: object) -> dict[str, object]:
    return {"value": parse_payload(value), "salt": _decode_if_ascii(signer.salt)}


def _select_unsign_arguments(
    signer: Any, signed_value: object, max_age: object = None, return_timestamp: bool = False
) -> dict[str, object]:
    return {
        "token": _decode_if_ascii(signed_value),
        "salt": _decode_if_ascii(signer.salt),
        "max_age": max_age,
        "timestamp": return_timestamp,
    }


def _decode_if_ascii(value: object) -> object:
    """Decode `value` if it is ASCII bytes, since text is serialized and searched faster."""
    return value.decode() if type(value) is bytes and value.isascii() else value
