"""Lesson 04: idempotency keys, and retries against a service without them.

A fake expense service that does not support idempotency keys.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from retrylab.core.processes.process import Process
from retrylab.core.world import World
from retrylab.course.kit.providers import open_shop as open_shop


def open_expenses(world: World, *, filed: Iterable[str] = ("R&D",)) -> None:
    """Serve "expenses": POST /reports files a report, and GET /reports?reference=... lists them.

    `filed` holds the references of the reports that exist at the start.
    """
    reports: list[dict[str, Any]] = [
        {"id": f"old_{n}", "reference": reference, "cents": 100}
        for n, reference in enumerate(filed, 1)
    ]

    def make_app(process: Process) -> Starlette:
        async def handle_reports(request: Request) -> JSONResponse:
            if request.method == "GET":
                reference_filter = request.query_params.get("reference")
                matches = [
                    report for report in reports if reference_filter in (None, report["reference"])
                ]
                return JSONResponse({"reports": matches})
            try:
                body = await request.json()
                report = {"reference": body["reference"], "cents": body["cents"]}
            except (ValueError, KeyError, TypeError):
                return JSONResponse({"error": "send JSON with reference and cents"}, 400)
            identifier = f"rep_{await process.effect('report', **report)}"
            reports.append({"id": identifier, **report})
            return JSONResponse({"id": identifier}, 201)

        return Starlette(routes=[Route("/reports", handle_reports, methods=["GET", "POST"])])

    world.serve("expenses", make_app)
