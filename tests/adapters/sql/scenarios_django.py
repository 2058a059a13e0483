"""The Django ORM, on a connection that is warm when recording and cold on replay."""

import threading
from functools import cache

import pytest

from tests.adapters.sql.suite import scenario


@cache
def configure_model(engine, database, host, port, user, password):
    import django
    from django.conf import settings
    from django.db import models

    address = {"NAME": database, "HOST": host, "PORT": port, "USER": user, "PASSWORD": password}
    options = {"ENGINE": f"django.db.backends.{engine}", "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
    settings.configure(DATABASES={"default": address | options}, DEBUG=True, TIME_ZONE="Asia/Tokyo")
    django.setup()

    class Customer(models.Model):
        id = models.AutoField(primary_key=True)
        name = models.CharField(max_length=20, unique=True)
        password = models.CharField(max_length=60)
        profile = models.JSONField(default=dict)
        joined = models.DateTimeField(auto_now_add=True)

        class Meta:
            app_label = "shop"

    return Customer


def get_customer_model(db):
    address = db.address
    return configure_model(
        db.driver.django, address.database, address.host, address.port, address.user, address.password
    )


def create_table(db):
    from django.db import connection

    Customer = get_customer_model(db)
    with connection.schema_editor() as editor:
        editor.create_model(Customer)
    Customer.objects.create(name="zed", password="hush-z", profile={"a": 1})
    assert Customer.objects.filter(profile__a=1).count() == 1


def handle_request(db):
    from django.db import IntegrityError, close_old_connections, transaction

    Customer = get_customer_model(db)
    close_old_connections()
    with transaction.atomic():
        Customer.objects.bulk_create(Customer(name=name, password=f"hush-{name}") for name in ("ann", "bob"))
        with pytest.raises(IntegrityError), transaction.atomic():
            Customer.objects.create(name="ann", password="hush-again")
        customers = list(
            Customer.objects.select_for_update().filter(name__in=["ann", "bob"]).order_by("name")
        )
        for customer in customers:
            customer.password = f"hush-new-{customer.name}"
        Customer.objects.bulk_update(customers, ["password"])
        transaction.set_rollback(db.change == "rollback")
    close_old_connections()
    match_count = Customer.objects.filter(password__iexact="hush-z", profile__a=1).count()
    return match_count, [
        (customer.name, customer.profile, customer.joined)
        for customer in Customer.objects.order_by("id").iterator(2)
    ]


@scenario(setup=create_table, changes=["rollback"], requires="django")
def django_warm_then_cold(db):
    get_customer_model(db)
    return handle_request(db)


@scenario(requires="django")
def django_in_a_new_thread(db):
    from django.db import connection, transaction

    def count_customers():
        with transaction.atomic(), transaction.atomic():
            counts.append(get_customer_model(db).objects.filter(profile__a=1).count())
        connection.close()

    counts = []
    thread = threading.Thread(target=count_customers)
    thread.start()
    thread.join()
    assert counts == [1]
