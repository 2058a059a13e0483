"""SQLAlchemy, with pools that are warm on one side and cold on the other."""

import asyncio
from contextlib import ExitStack
from functools import cache, partial

import pytest

import shadowcap
from tests.adapters.sql.suite import scenario


@cache
def define_models():
    import sqlalchemy as sa
    from sqlalchemy import orm

    class Base(orm.DeclarativeBase):
        pass

    class Member(Base):
        __tablename__ = "members"
        id = sa.Column(sa.Integer, primary_key=True)
        name = sa.Column(sa.String(20), unique=True)
        password = sa.Column(sa.String(60))
        profile = sa.Column(sa.JSON)

    return sa, orm, Member


def build_engine(db, size, engine_factory=None, scheme=None):
    sa, _, _ = define_models()
    engine = (engine_factory or sa.create_engine)(
        db.build_url(scheme or db.driver.sqlalchemy), pool_size=size, pool_pre_ping=True
    )

    @sa.event.listens_for(getattr(engine, "sync_engine", engine), "connect")
    def configure_connection(connection, _):
        settings = {"sqlite": "PRAGMA foreign_keys = ON", "mysql": "SET @app = 1"}
        connection.cursor().execute(settings.get(db.driver.kind, "SET application_name = 'shop'"))
        connection.commit()

    return engine


def warm_up_pool(engine, size):
    with ExitStack() as stack:
        for _ in range(size):
            stack.enter_context(engine.connect())
    return engine


def recreate_tables(db):
    engine, metadata = build_engine(db, 2), define_models()[2].metadata
    metadata.drop_all(engine)
    metadata.create_all(engine)
    return warm_up_pool(engine, 2)


def sign_up(session, change=None):
    sa, _, Member = define_models()
    names = ["ann", "bob", "eve" if change == "value" else "cy"]
    session.add_all(Member(name=name, password=f"hush-{name}", profile={"tags": [name]}) for name in names)
    session.flush()
    with pytest.raises(sa.exc.IntegrityError), session.begin_nested():
        session.add(Member(name="ann"))
    ann = session.scalars(sa.select(Member).where(Member.password == "hush-ann")).one()
    ann.password = "hush-new"
    session.rollback() if change == "rollback" else session.commit()
    streamed = session.scalars(sa.select(Member).order_by(Member.id).execution_options(yield_per=2))
    return [(member.id, member.name, member.profile) for member in streamed]


def run_sign_up(db, engine):
    sa, orm, Member = define_models()

    @shadowcap.entry("sign up")
    def run_entry():
        with orm.Session(engine) as session, engine.connect() as other:
            members = sign_up(session, db.change)
            return members, other.scalar(sa.select(sa.func.count()).select_from(Member.__table__))

    try:
        return run_entry(), engine.dialect.server_version_info, engine.dialect.default_schema_name
    finally:
        engine.dispose()


@scenario(setup=recreate_tables, changes=["value", "rollback"], requires="sqlalchemy")
def sqlalchemy_warm_then_cold(db):
    return run_sign_up(db, db.setup_result or build_engine(db, 5))


@scenario(setup=lambda db: recreate_tables(db).dispose(), requires="sqlalchemy")
def sqlalchemy_cold_then_warm(db):
    return run_sign_up(db, warm_up_pool(build_engine(db, 2), 2) if db.replay else build_engine(db, 5))


@scenario(setup=recreate_tables, changes=["lost by a reset"], requires="sqlalchemy")
def a_pool_reset_that_loses_writes_is_detected(db):
    engine = db.setup_result or build_engine(db, 1)
    connection = engine.raw_connection()
    db.execute(connection, "DELETE FROM members WHERE id = 1")
    if db.change:
        connection.close()
        connection = engine.raw_connection()
    db.execute(connection, "DELETE FROM members WHERE id = 2")
    connection.commit()
    connection.close()
    engine.dispose()


def _use_serializable_once(db):
    engine = build_engine(db, 1)
    engine.connect().execution_options(isolation_level="SERIALIZABLE", postgresql_readonly=True).close()
    return engine


@scenario(setup=_use_serializable_once, requires="sqlalchemy")
def a_setting_that_the_pool_has_reset_is_not_in_the_key(db):
    engine = db.setup_result or build_engine(db, 1)
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1
    engine.dispose()


def _recreate_tables_async(db):
    async def create_tables():
        engine = _build_async_engine(db, 1)
        async with engine.begin() as connection:
            await connection.run_sync(define_models()[2].metadata.drop_all)
            await connection.run_sync(define_models()[2].metadata.create_all)
        await engine.dispose()

    asyncio.run(create_tables())


def _build_async_engine(db, size):
    from sqlalchemy.ext.asyncio import create_async_engine

    return build_engine(db, size, create_async_engine, db.driver.sqlalchemy_async)


@scenario(setup=_recreate_tables_async, changes=["value"], requires="sqlalchemy_async")
def sqlalchemy_async(db):
    from sqlalchemy.ext.asyncio import AsyncSession

    sa, _, Member = define_models()

    async def select_name(engine, number):
        async with AsyncSession(engine) as session:
            return await session.scalar(sa.select(Member.name).where(Member.id == number))

    async def main():
        engine = _build_async_engine(db, 5 if db.replay else 2)
        try:
            async with AsyncSession(engine) as session:
                members = await session.run_sync(sign_up, db.change)
            return members, await asyncio.gather(*map(partial(select_name, engine), [1, 2, 3]))
        finally:
            await engine.dispose()

    return asyncio.run(main())
