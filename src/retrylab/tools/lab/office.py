"""Stateless tools: two reads, a keyed write, a write with a lookup, and an unprotected write."""

import re
from typing import Annotated

from pydantic import Field

from retrylab.tools.declaration import Context, tool

_DOCS = (
    "Meals: up to 6000 cents a day, with a receipt.",
    "Taxis: allowed to and from an airport or a station.",
    "Hotels: up to 18000 cents a night.",
    "Approval: a report over 50000 cents needs a manager's approval.",
    "Receipts: keep them in /home/ada/receipts, and move them to filed once reported.",
)
Reference = Annotated[str, Field(min_length=1, description="Yours, and unique to this report.")]
Cents = Annotated[int, Field(gt=0)]


@tool(kind="stateless-read")
async def search_docs(context: Context, query: str) -> list[str]:
    """Search the expense policy."""
    words = re.findall(r"\w{3,}", query.lower())
    return [line for line in _DOCS if any(word in line.lower() for word in words)]


@tool(kind="stateless-read")
async def find_expense_report(context: Context, reference: Reference) -> str | None:
    """The id of the report that was filed under this reference, if any."""
    report_id = await context.process.redis.get(f"report:{reference}")
    return None if report_id is None else str(report_id)


async def _file_report(context: Context, reference: str, cents: int) -> str:
    number = await context.process.effect("report", reference=reference, cents=cents)
    await context.process.redis.set(f"report:{reference}", f"R{number}")
    return f"R{number}"


@tool(kind="stateless-write", keyed=True, lookup=find_expense_report)
async def submit_expense_report(context: Context, reference: Reference, cents: Cents) -> str:
    """File an expense report, and return its id."""
    return await _file_report(context, reference, cents)


@tool(kind="stateless-write", lookup=find_expense_report)
async def submit_legacy_report(context: Context, reference: Reference, cents: Cents) -> str:
    """File an expense report with the old system, which knows nothing of keys."""
    return await _file_report(context, reference, cents)


@tool(kind="stateless-write")
async def send_email(context: Context, to: str, text: str) -> None:
    """Send an email. There is no key, and no way to ask whether one went out."""
    await context.process.effect("email", to=to, text=text)
