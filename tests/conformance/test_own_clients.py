"""Third-party HTTP clients get the same results in the simulator as on a socket to uvicorn."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import retrylab

from .client_rows import (
    CLIENT_ADAPTERS,
    CRASH_ROW_NAMES,
    KEEP_ALIVE_ROW_NAME,
    RUNNING_SERVER_ROWS,
    add_request_counter,
    run_rows,
)
from .test_http import UvicornServer, WorldServer, make_service_app


@pytest.fixture(scope="module")
def uvicorn_results(require_dependency):
    require_dependency(module="aiohttp")
    require_dependency(module="httpx2")
    require_dependency(module="requests")

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(30))
        async with UvicornServer("conformance.client_rows") as server:
            return await run_rows(server)

    return asyncio.run(main())


@pytest.fixture(scope="module")
def simulator_results(uvicorn_results):
    async def scenario(world):
        return await run_rows(
            WorldServer(world, lambda process: add_request_counter(make_service_app(process)))
        )

    run = retrylab.run(scenario, "stall at shop step fault-point")
    assert run.ok, run.message
    return run.value


@pytest.mark.parametrize("row_name", [*RUNNING_SERVER_ROWS, *CRASH_ROW_NAMES])
def test_simulator_matches_uvicorn_for_each_client_library(
    row_name, uvicorn_results, simulator_results
):
    def select_row(results):
        return {client_name: results[client_name, row_name] for client_name in CLIENT_ADAPTERS}

    assert select_row(simulator_results) == select_row(uvicorn_results)


def test_http_client_reuses_its_connection_as_on_uvicorn(uvicorn_results, simulator_results):
    key = "http.client", KEEP_ALIVE_ROW_NAME
    assert simulator_results[key] == uvicorn_results[key]


@pytest.fixture(scope="module")
def child_results(uvicorn_results):
    async def run_rows_in_job(world):
        world.serve("shop", lambda process: add_request_counter(make_service_app(process)))
        return await world.spawn("job", f"{run_rows.__module__}:run_rows_in_process")

    run = retrylab.run(run_rows_in_job)
    assert run.ok, run.message
    return run.value


def remove_close_header(result):
    """Remove `Connection: close`, which every response to a child process has, from `result`."""
    if isinstance(result, list | tuple):
        return [remove_close_header(item) for item in result if not is_close_header(item)]
    return result


def is_close_header(item):
    return isinstance(item, list | tuple) and [str(part).lower() for part in item] == [
        "connection",
        "close",
    ]


@pytest.mark.parametrize("row_name", RUNNING_SERVER_ROWS)
def test_child_process_matches_uvicorn_for_each_client_library(
    row_name, uvicorn_results, child_results
):
    def select_row(results):
        return {name: remove_close_header(results[name, row_name]) for name in CLIENT_ADAPTERS}

    assert select_row(child_results) == select_row(uvicorn_results)
