"""Apps that do not import retrylab, and read their database URL from the environment."""

import asyncio
import textwrap
from contextlib import suppress

import httpx
import pytest

import retrylab

DJANGO_FILES = {
    "__init__.py": "",
    "settings.py": """
        import os
        from urllib.parse import urlsplit

        url = urlsplit(os.environ["DATABASE_URL"])
        DATABASES = {
            "default": {
                "ENGINE": "django.db.backends." + url.scheme.replace("sqlite", "sqlite3"),
                "NAME": url.path[1:],
                "USER": url.username,
                "HOST": url.hostname,
                "PORT": url.port,
                "ATOMIC_REQUESTS": url.scheme == "postgresql",
            }
        }
        SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["*"], "shop.urls"
        INSTALLED_APPS, DEFAULT_AUTO_FIELD = ["shop"], "django.db.models.AutoField"
    """,
    "models.py": """
        import os

        from django.db import models

        class Order(models.Model):
            key = models.CharField(max_length=9, unique=os.environ["UNIQUE"] == "True")
            placed = models.DateTimeField(auto_now_add=True)

            class Meta:
                db_table = "orders"
    """,
    "urls.py": """
        from django.http import JsonResponse
        from django.urls import path

        from shop.models import Order

        def create_order(request, key):
            order, _ = Order.objects.get_or_create(key=key)
            return JsonResponse({"id": order.id})

        urlpatterns = [path("orders/<key>", create_order)]
    """,
    "main.py": """
        import os

        from django.core.management import call_command
        from django.core.wsgi import get_wsgi_application

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
        app = get_wsgi_application()

        def migrate():
            call_command("migrate", run_syncdb=True)
    """,
}

SQLALCHEMY_FILES = {
    "__init__.py": "",
    "main.py": """
        import os

        from flask import Flask
        from sqlalchemy import create_engine, orm
        from sqlalchemy.exc import IntegrityError

        url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:")
        engine = create_engine(url, pool_pre_ping=True)
        session = orm.scoped_session(orm.sessionmaker(engine))
        app = Flask(__name__)
        app.teardown_appcontext(lambda error: session.remove())

        class Base(orm.DeclarativeBase):
            pass

        class Order(Base):
            __tablename__ = "orders"
            id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
            key: orm.Mapped[str] = orm.mapped_column(unique=os.environ["UNIQUE"] == "True")

        @app.post("/orders/<key>")
        def create_order(key):
            if not session.query(Order).filter_by(key=key).first():
                try:
                    session.add(Order(key=key))
                    session.commit()
                except IntegrityError:
                    session.rollback()
            return {"id": session.query(Order).filter_by(key=key).first().id}

        def migrate():
            Base.metadata.create_all(engine)
    """,
}


@pytest.fixture(params=["django", "sqlalchemy"])
def app_package(request, require_dependency, tmp_path, monkeypatch):
    require_dependency(module=request.param)
    require_dependency(module="flask")
    (tmp_path / "shop").mkdir()
    for name, source in (DJANGO_FILES if request.param == "django" else SQLALCHEMY_FILES).items():
        (tmp_path / "shop" / name).write_text(textwrap.dedent(source), encoding="utf-8")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sqlite", "postgresql"])
def explorer(request, app_package):
    server = request.getfixturevalue("postgres_url") if request.param != "sqlite" else None

    def explore_app(unique, faults):
        async def scenario(world):
            db = world.database(server=server)
            env = {"DATABASE_URL": db.url, "UNIQUE": str(unique)}
            await world.spawn("migrate", "shop.main:migrate", env=env, faults=[])
            world.serve("shop", "shop.main:app", instances=2, env=env)
            for _ in range(9):
                with suppress(httpx.TransportError):
                    if (await world.client("shop", timeout=2).post("/orders/a")).is_success:
                        break
                await asyncio.sleep(1)
            await world.settle()
            assert db.query("SELECT key FROM orders") == [("a",)], "Expected exactly one order."

        return retrylab.explore(scenario, 1, faults=faults)

    return explore_app


def test_explore_reports_check_then_insert_race_at_app_source_line(explorer):
    result = explorer(unique=False, faults=["stall"])
    assert str(result.counterexample.plan) == "stall at shop sql INSERT orders #1", result
    insert = next(e for e in result.counterexample.trace if e.text.startswith("INSERT INTO orders"))
    assert insert.where.file.endswith(("urls.py", "main.py"))


def test_explore_finds_no_race_with_unique_constraint(explorer):
    result = explorer(unique=True, faults=["stall", "crash"])
    assert result.ok, result
