"""The result or exception of a job reaches the scenario from a child process unchanged."""

import importlib
import sys

import pytest

import retrylab
from retrylab import live

JOB_SOURCE = """
    import dataclasses, enum

    class Status(enum.Enum):
        PAID = 1

    @dataclasses.dataclass
    class Receipt:
        status: Status

    class Declined(Exception):
        def __init__(self, order_id):
            super().__init__(f"Order {order_id} was declined.")

    def get_receipt():
        return Receipt(Status.PAID)

    def decline_order():
        raise Declined(7)

    def open_missing_file():
        open("missing.txt")

    def decode_invalid_text():
        bytes([255]).decode()

    def validate_invalid_number():
        import pydantic
        pydantic.TypeAdapter(int).validate_python("x")

    def raise_group():
        raise ExceptionGroup("Two orders failed", [Declined(1), Declined(2)])

    def raise_from_itself():
        error = Declined(7)
        raise error from error

    def raise_while_handling():
        try:
            decline_order()
        except Declined:
            raise ValueError("No order.")

    def raise_from_none():
        try:
            decline_order()
        except Declined:
            raise ValueError("No order.") from None
    """


@pytest.fixture
def orders_module(project_writer, monkeypatch):
    monkeypatch.syspath_prepend(project_writer({"orders.py": JOB_SOURCE}))
    return importlib.import_module("orders")


def get_job_outcome(function_name, run_scenario=retrylab.run):
    async def run_job(world):
        try:
            return await world.spawn("job", f"orders:{function_name}")
        except Exception as error:
            return error

    return run_scenario(run_job).value


@pytest.mark.parametrize("run_scenario", [retrylab.run, live.run])
def test_result_has_class_that_scenario_imported(orders_module, run_scenario):
    assert get_job_outcome("get_receipt", run_scenario) == orders_module.get_receipt()


def test_result_does_not_import_its_module(project_writer, monkeypatch):
    monkeypatch.syspath_prepend(project_writer({"orders.py": JOB_SOURCE}))
    assert get_job_outcome("get_receipt").status.name == "PAID"
    assert "orders" not in sys.modules


def test_runs_with_same_seed_do_not_confuse_classes(project_writer):
    project_writer({"orders.py": JOB_SOURCE})
    receipt = get_job_outcome("get_receipt")
    error = get_job_outcome("decline_order")
    assert (type(receipt).__name__, type(error).__name__) == ("Receipt", "Declined")


@pytest.mark.parametrize(
    "function_name",
    [
        "decline_order",
        "open_missing_file",
        "decode_invalid_text",
        "validate_invalid_number",
        "raise_group",
        "raise_from_itself",
        "raise_while_handling",
        "raise_from_none",
    ],
)
def test_exception_matches_that_of_direct_call(orders_module, function_name):
    with pytest.raises(Exception, match=".") as raised:
        getattr(orders_module, function_name)()
    error, expected = get_job_outcome(function_name), raised.value
    assert (type(error), str(error)) == (type(expected), str(expected))
    assert error.__suppress_context__ == expected.__suppress_context__
