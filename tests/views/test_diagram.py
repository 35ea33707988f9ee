from contextlib import suppress
from xml.etree import ElementTree

import httpx
import pytest

import retrylab
from retrylab import views
from retrylab.core.faults.plan import NETWORK_FAULTS
from retrylab.course.lesson04 import open_shop
from retrylab.views.diagram import render_diagram_svg
from retrylab.views.text_diagram import format_diagram


async def run_purchase_scenario(world, keys=False, customer="Ada", attempts=3):
    open_shop(world)
    client = world.client("shop", headers={"Idempotency-Key": "order-1"} if keys else {})
    for _ in range(attempts):
        with suppress(httpx.TransportError):
            response = await client.post("/charges", json={"customer": customer, "cents": 5})
            if response.is_success:
                break
    await world.settle()
    assert len(world.effects()) <= 1, f"{customer} paid twice"


def get_svg_labels(run):
    document = ElementTree.fromstring(render_diagram_svg(run))
    return [node.text for node in document.iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize(
    "plan",
    [f"{kind} at shop POST /charges" for kind in NETWORK_FAULTS]
    + ["stall at shop effect charge", "crash at shop effect charge"],
)
def test_svg_and_text_diagrams_label_the_injected_fault(plan):
    run, kind = retrylab.run(run_purchase_scenario, plan), plan.split()[0]
    assert kind in " ".join(get_svg_labels(run)) and kind in format_diagram(run)


def test_svg_diagram_labels_lanes_times_keys_effects_and_violation():
    plan = "drop-response at shop POST /charges"
    broken = get_svg_labels(retrylab.run(run_purchase_scenario, plan))
    held = get_svg_labels(retrylab.run(lambda world: run_purchase_scenario(world, keys=True), plan))
    assert {"client", "shop-1", "shop-2", "2.000 s", "▲ the rule broke here"} <= set(broken)
    assert sum("charge #" in label for label in broken) == 2
    assert held.count("key order-1") == 2 and "▲ the rule broke here" not in held


def test_views_escape_user_text():
    name = "<script>\x00&"
    run = retrylab.run(
        lambda world: run_purchase_scenario(world, customer=name), "duplicate at shop POST /charges"
    )
    assert any("<script>" in label for label in get_svg_labels(run))
    for view in (run, views.table([{name: run}], name), views.side_by_side({name: name})):
        assert "<script>" not in view._repr_html_()


def test_text_diagram_collapses_repeated_rows():
    run = retrylab.run(
        lambda world: run_purchase_scenario(world, attempts=200), rates={"refuse": 1}
    )
    assert "the same 197 times more" in format_diagram(run)
    assert len(format_diagram(run).splitlines()) < 10


def test_trimmed_keeps_the_violating_event():
    run = retrylab.run(run_purchase_scenario, "duplicate at shop POST /charges")
    assert [effect.broke for effect in views.trimmed(run, hide=["effect"]).effects()] == [True]


def test_playground_redraws_on_change_and_displays_exceptions():
    def draw_output(cents=4):
        return f"{100 // cents} each"

    panel = views.playground(draw_output, cents=(0, 10, 1))
    slider = panel.children[0].children[0]
    assert "25 each" in panel._repr_mimebundle_()["text/html"]
    slider.value = 5
    assert "20 each" in panel.output.value
    slider.value = 0
    assert "ZeroDivisionError" in panel.output.value


def test_playground_clears_previous_verdict_on_interrupt():
    def draw_output(stop=False):
        if stop:
            raise KeyboardInterrupt
        return "Held."

    panel = views.playground(draw_output, stop=False)
    panel.children[0].children[0].value = True
    assert "Stopped" in panel.output.value and "Held" not in panel.output.value
    assert not panel.state.working


def test_text_diagram_does_not_collapse_requests_with_different_keys():
    async def send_keyed_requests(world):
        open_shop(world)
        for number in range(8):
            with suppress(httpx.TransportError):
                await world.client("shop").post("/", headers={"Idempotency-Key": f"k{number}"})

    assert "the same" not in format_diagram(retrylab.run(send_keyed_requests, rates={"refuse": 1}))
