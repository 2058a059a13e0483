"""The HTTP adapters, and the client-independent model on which requests are matched and redacted."""

from typing import TYPE_CHECKING

from shadowcap._lazy import create_lazy_getattr

# Imported lazily, because commands that only read a journal need little more than `model`.
_LAZY_EXPORTS = {
    "HttpBody": "body",
    "HttpInterceptor": "interceptor",
    "HttpRequest": "model",
    "HttpResponse": "interceptor",
    "ResponseHead": "model",
    "UploadBuffer": "model",
    "create_interceptor": "interceptor",
}

if TYPE_CHECKING:
    from shadowcap.adapters._http.body import HttpBody
    from shadowcap.adapters._http.interceptor import HttpInterceptor, HttpResponse, create_interceptor
    from shadowcap.adapters._http.model import HttpRequest, ResponseHead, UploadBuffer
else:
    __getattr__ = create_lazy_getattr(__name__, _LAZY_EXPORTS)

__all__ = [
    "HttpBody",
    "HttpInterceptor",
    "HttpRequest",
    "HttpResponse",
    "ResponseHead",
    "UploadBuffer",
    "create_interceptor",
]
