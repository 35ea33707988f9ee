import uuid

import httpx


async def order(client):
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    for _ in range(3):
        try:
            return (await client.post("/orders", headers=headers)).json()["id"]
        except httpx.TransportError:
            print("trying again")


def double(number):
    return 2 * number


q_shop = ("b", 2)
