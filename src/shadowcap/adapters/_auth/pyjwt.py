"""Hooks for PyJWT's encoder, decoder and JWKS client."""

import sys
from types import ModuleType
from typing import Any

from shadowcap._runtime.patching import Hook
from shadowcap.adapters._auth.base import Signer, Verifier, hook_module


def create_hooks() -> list[Hook]:
    # Another library is also called "jwt", and has no module api_jwt. PyJWT binds jwt.decode and jwt.encode
    # on import, so the guards are on methods that those call.
    guarded = ("PyJWT._validate_claims", "PyJWS.encode", "PyJWT.decode_complete")
    return [hook_module("jwt.api_jwt", _patch_pyjwt, *guarded)]


def _patch_pyjwt(api: ModuleType) -> list[Hook]:
    jwt_class = api.PyJWT
    jws_class = sys.modules["jwt.api_jws"].PyJWS
    jwks_module = sys.modules["jwt.jwks_client"]
    header_verifier = Verifier("jwt", "header", lambda self, jwt: {"token": jwt})
    key_lookup = _SigningKeyLookup(
        "jwt", "signing_key", lambda self, kid: {"kid": kid}, secret=["return.k", "return.d"]
    )
    return [
        _JwtDecoder("jwt", "decode", _select_decode_arguments).patch_function(jwt_class.decode_complete),
        Signer("jwt", "encode", _select_encode_arguments).patch_function(jwt_class.encode),
        header_verifier.patch_function(jws_class.get_unverified_header),
        key_lookup.patch_attribute(jwks_module.PyJWKClient, "get_signing_key"),
    ]


def _select_decode_arguments(
    codec: Any,
    jwt: object,
    key: object = "",
    algorithms: object = None,
    options: object = None,
    *args: object,
    **claims: object,
) -> dict[str, object]:
    disabled_checks = [
        name for name, is_enabled in codec.options.items() if name.startswith("verify") and not is_enabled
    ]
    arguments = {
        "token": jwt,
        "algorithms": algorithms,
        "options": options,
        "more": args,
        "unchecked": disabled_checks,
    }
    return {name: value for name, value in (arguments | claims).items() if value}


def _select_encode_arguments(
    codec: object,
    payload: object,
    key: object,
    algorithm: object = None,
    headers: object = None,
    *_: object,
    **__: object,
) -> dict[str, object]:
    return {
        "payload": payload,
        "algorithm": algorithm if type(algorithm) is str else None,
        "headers": headers,
    }


class _JwtDecoder(Verifier):
    """Records `decode_complete` without the signature, from which the token could be reconstructed."""

    def encode_result(self, result: dict[str, Any]) -> object:
        # The usual "typ": "JWT" becomes a flag: it looks like a secret name, and triggers a slow search.
        header = {name: value for name, value in result["header"].items() if (name, value) != ("typ", "JWT")}
        return {"header": header, "typed": header != result["header"], "payload": result["payload"]}

    def decode_result(self, stored: dict[str, Any]) -> object:
        header = stored["header"] | ({"typ": "JWT"} if stored["typed"] else {})
        return {"header": header, "payload": stored["payload"], "signature": b""}


class _SigningKeyLookup(Verifier):
    """Records `get_signing_key`, whose keys are cached across requests, so that each run replays alone."""

    can_run_live = False

    def encode_result(self, result: Any) -> object:
        return dict(result._jwk_data)

    def decode_result(self, stored: object) -> object:
        return sys.modules["jwt.api_jwk"].PyJWK(stored)
