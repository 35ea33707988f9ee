"""Measure a schedule of apps that are given as import strings, against one import of each app."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from statistics import median

import httpx
import psutil
from measuring import Row, print_table

import retrylab

SHORT_SEARCH, LONG_SEARCH = 40, 200

ORDER_ROUTE = """
@app.post("/orders")
async def create_order(idempotency_key: str = Header()):
    if await redis.set(idempotency_key, "done", nx=True):
        (await bank.post("/charges")).raise_for_status()
"""
FASTAPI_HEADER = """
import httpx
from fastapi import FastAPI, Header
from pydantic import BaseModel
from redis.asyncio import Redis

app = FastAPI()
redis = Redis()
bank = httpx.AsyncClient(base_url="http://bank")
"""
FASTAPI_MODEL = """
class Model{0}(BaseModel):
    id: int
    name: str
    price: float | None = None
    tags: list[str] = []
"""
FASTAPI_ROUTE = """
@app.post("/items{0}/{{item_id}}")
async def update_item{0}(item_id: int, body: Model{1}, query: str = "") -> Model{1}:
    return body
"""
DJANGO_FILES = {
    "__init__.py": "",
    "settings.py": """
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "not a secret", ["*"], "site_app.urls"
CONTRIB = ["admin", "auth", "contenttypes", "sessions", "messages"]
INSTALLED_APPS = [*(f"django.contrib.{name}" for name in CONTRIB), "site_app"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
""",
    "wsgi.py": """
import os
from django.core.wsgi import get_wsgi_application

os.environ["DJANGO_SETTINGS_MODULE"] = "site_app.settings"
app = get_wsgi_application()
""",
    "admin.py": """
from django.apps import apps
from django.contrib import admin

admin.site.register(list(apps.get_app_config("site_app").get_models()))
""",
    "urls.py": """
import httpx, redis
from django.contrib import admin
from django.http import HttpResponse
from django.urls import path

store = redis.Redis()

def create_order(request):
    if store.set(request.headers["Idempotency-Key"], "done", nx=True):
        httpx.post("http://bank/charges").raise_for_status()
    return HttpResponse()

urlpatterns = [path("admin/", admin.site.urls), path("orders", create_order)]
""",
}
DJANGO_MODEL = """
class Model{0}(models.Model):
    name = models.CharField(max_length=50)
    created = models.DateTimeField(auto_now_add=True)
    owner = models.ForeignKey("auth.User", models.CASCADE, related_name="+")
"""
FASTAPI_LIBRARIES = "fastapi, httpcore, httpx, redis.asyncio; fastapi.FastAPI()"
DJANGO_LIBRARIES = (
    "django.core.wsgi, django.db.models, django.template, django.views.generic, httpx, redis"
)


def write_apps(directory: Path) -> None:
    for name, route_count, model_count in (("small_app", 2, 1), ("large_app", 99, 50)):
        models = "".join(map(FASTAPI_MODEL.format, range(model_count)))
        routes = [FASTAPI_ROUTE.format(index, index % model_count) for index in range(route_count)]
        source = FASTAPI_HEADER + models + "".join(routes) + ORDER_ROUTE
        (directory / f"{name}.py").write_text(source)
    models = "from django.db import models\n" + "".join(map(DJANGO_MODEL.format, range(20)))
    (directory / "site_app").mkdir()
    for name, source in (DJANGO_FILES | {"models.py": models}).items():
        (directory / "site_app" / name).write_text(source)


def time_import(libraries: str, modules: str) -> float:
    """Return the seconds that importing `modules` takes, once `libraries` have been imported."""
    script = (
        f"import time, {libraries}; start_time = time.perf_counter(); import {modules}; "
        "print(time.perf_counter() - start_time)"
    )
    return median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))


def make_bank(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            await process.effect("charge")
            await send({"type": "http.response.start", "status": 201})
            await send({"type": "http.response.body"})

    return handle_request


def measure_search(import_string: str) -> tuple[float, float, float]:
    """Return the seconds per schedule of `import_string`, and the megabytes at two points.

    The time is that from schedule `SHORT_SEARCH` to schedule `LONG_SEARCH` of one search.
    """
    schedule_count, samples = 0, []

    async def place_order(world):
        nonlocal schedule_count
        schedule_count += 1
        if schedule_count in (SHORT_SEARCH, LONG_SEARCH):
            samples.append((os.times().elapsed, measure_memory(), os.times().elapsed))
        world.serve("bank", make_bank)
        world.serve("shop", import_string, instances=2)
        for _ in range(5):
            with suppress(httpx.TransportError):
                headers = {"Idempotency-Key": "k"}
                if (await world.client("shop").post("/orders", headers=headers)).is_success:
                    break
            await asyncio.sleep(1)
        await world.settle()

    result = retrylab.explore(place_order, 3, max_schedules=LONG_SEARCH, progress=False)
    assert result.schedules == LONG_SEARCH, result.message
    (_, first_memory, start_time), (end_time, last_memory, _) = samples
    return (end_time - start_time) / (LONG_SEARCH - SHORT_SEARCH), first_memory, last_memory


def measure_memory() -> float:
    """Return the megabytes of this process and its descendants, counting shared pages once."""
    total_bytes = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            total_bytes += getattr(memory, "pss", memory.uss)
    return total_bytes / 2**20


def run_benchmark() -> Iterator[Row]:
    apps = [
        ("FastAPI, 3 routes", "small_app:app", FASTAPI_LIBRARIES, "small_app"),
        ("FastAPI, 100 routes and 50 models", "large_app:app", FASTAPI_LIBRARIES, "large_app"),
        (
            "Django, admin and 20 models",
            "site_app.wsgi:app",
            DJANGO_LIBRARIES,
            "site_app.wsgi, site_app.urls",
        ),
    ]
    process = psutil.Process()
    cpus = process.cpu_affinity()
    process.cpu_affinity(cpus[-1:])
    try:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            write_apps(Path(directory))
            for label, import_string, libraries, modules in apps:
                import_seconds = time_import(libraries, modules)
                seconds, first_memory, last_memory = measure_search(import_string)
                yield Row(
                    f"A schedule on two instances: {label}",
                    f"{seconds * 1000:.0f} ms: {seconds / import_seconds:.2f} of an import of "
                    f"{import_seconds * 1000:.0f} ms; {first_memory:.0f} → {last_memory:.0f} MB",
                )
    finally:
        process.cpu_affinity(cpus)


if __name__ == "__main__":
    print_table(run_benchmark())
