"""Grace's refund service. In production: uvicorn refunds:app"""

import os

import httpx
from redis.asyncio import Redis
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

PASS_KEY = os.environ.get("PASS_KEY") == "yes"

redis = Redis.from_url(os.environ.get("REDIS_URL", "redis://cache/0"))
http = httpx.AsyncClient(timeout=5)


async def refund(request):
    key = request.headers["Idempotency-Key"]
    if not await redis.exists(key):
        headers = {"Idempotency-Key": key} if PASS_KEY else {}
        paid = await http.post("https://bank.test/payouts", headers=headers)
        paid.raise_for_status()
        await redis.set(key, "done", ex=86400)
        await http.post("https://mail.test/letters")
    return JSONResponse({"refunded": True}, 201)


app = Starlette(routes=[Route("/refunds", refund, methods=["POST"])])
