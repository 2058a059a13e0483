"""The WSGI module of the Django project. `START_ORDER` lists what starts before Django, in order."""

import os

START_ORDER = os.environ["START_ORDER"].split(",")

for component in START_ORDER:
    if component == "sentry":
        import sentry_sdk

        sentry_sdk.init(dsn=os.environ["SENTRY_DSN"], traces_sample_rate=1.0)
    else:
        import shadowcap

        shadowcap.capture("captures").start()

from mysite.wsgi import application  # noqa: E402

if "capture" in START_ORDER:
    from shadowcap.adapters.wsgi import ShadowcapMiddleware

    application = ShadowcapMiddleware(application)
