"""Tests of the viewer's Python backend. tests/browser tests its JavaScript."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from starlette.responses import JSONResponse, PlainTextResponse

import retrylab
from retrylab import views
from retrylab.core.faults.plan import FAULTS
from retrylab.views import fault_map
from retrylab.views.fault_options import FaultOptions

REQUEST = "shop POST /charges #1"


def create_shop(process):
    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            if await process.redis.set("claim", "mine", nx=True, ex=5):
                await process.effect("charge")
            await JSONResponse("ok")(scope, receive, send)

    return handle_request


async def run_checkout_scenario(world, pause=6):
    async def post_charge(process):
        for _ in range(2):
            with suppress(httpx.TransportError):
                return await process.client("shop").post("/charges")
            await asyncio.sleep(pause)

    world.serve("shop", create_shop)
    await world.spawn("agent", post_charge)
    await world.settle()
    assert len(world.effects()) <= 1, "Twice."


def get_rows(viewer):
    return viewer.state.scene["diagram"]["rows"]


def get_available_faults(viewer):
    steps = [step for row in get_rows(viewer) for step in row["steps"] if step["open"]]
    return {(kind, step["name"]) for step in steps for kind in step["kinds"]}


def compute_fault_map(viewer):
    viewer.handle_request({"do": "map", "turn": ""})
    while viewer.state.map["due"]:
        viewer.handle_request({"do": "map", "turn": ""})
    steps = viewer.state.map["steps"]
    return {(kind, step["name"]): cell for step in steps for kind, cell in step["cells"].items()}


def test_fault_options_describe_every_fault_kind():
    assert set(FaultOptions().describe_kinds()) == set(FAULTS)


def test_viewer_adds_and_removes_every_fault_at_every_step():
    viewer = views.fault_picker(run_checkout_scenario, faults=FAULTS)
    sites = retrylab.run(run_checkout_scenario).sites
    assert get_available_faults(viewer) == {
        (kind, str(site.step)) for site in sites for kind in site.kinds
    }
    for kind, step in sorted(get_available_faults(viewer)):
        viewer.handle_request({"do": "add", "kind": kind, "step": step})
        assert viewer.state.scene["plan"] == f"{kind} at {step}"
        (marked_fault,) = {row["fault"]["text"] for row in get_rows(viewer) if row["fault"]}
        viewer.handle_request({"do": "remove", "fault": marked_fault})
        assert viewer.state.scene["plan"] == "no faults"


def test_stepper_shows_last_source_line_for_row_without_location():
    viewer = views.fault_picker(run_checkout_scenario, plan="crash at shop effect charge")
    (restart,) = (row for row in get_rows(viewer) if "restarts" in row["says"]["what"])
    code = viewer.state.scene["diagram"]["code"][restart["code"]]
    assert restart["codeTitle"] == "Your last step before this"
    assert 'effect("charge")' in code["lines"][code["line"] - code["first"]]
    assert (
        get_rows(viewer)[-1]["says"]["what"] == "returns"
        and get_rows(viewer)[-1]["code"] is not None
    )


def test_viewer_draws_start_step_in_lane_of_its_instance():
    async def run_startup_scenario(world):
        service = world.serve("shop", create_shop, instances=2)
        await world.client("shop").post("/charges")
        service.kill("shop-1")
        await asyncio.sleep(1)

    viewer = views.fault_picker(run_startup_scenario, faults=["skew"])
    starts = [
        row["says"]["who"]
        for row in get_rows(viewer)
        if row["steps"] and "start" in row["says"]["what"]
    ]
    assert starts == ["shop-1", "shop-2", "shop-1"]


@pytest.mark.parametrize(("body", "expected"), [("Not Found", ""), ("Found", "Found")])
def test_row_detail_omits_body_equal_to_reason_phrase(body, expected):
    async def run_response_scenario(world):
        world.serve("shop", lambda process: PlainTextResponse(body, 404))
        await world.client("shop").get("/")

    assert get_rows(views.fault_picker(run_response_scenario))[-1]["says"]["detail"] == expected


def test_viewer_adds_clickable_row_for_return_step():
    viewer = views.fault_picker(lambda world: world.spawn("agent", lambda _: asyncio.sleep(1)))
    assert get_available_faults(viewer) == {
        ("stall", "agent return #1"),
        ("crash", "agent return #1"),
        ("terminate", "agent return #1"),
    }


def test_fault_map_matches_run_statuses_and_updates_with_controls():
    viewer = views.fault_picker(run_checkout_scenario, pause=[6, 1])
    cells = compute_fault_map(viewer)
    assert set(cells) == get_available_faults(viewer)
    for (kind, step), cell in cells.items():
        assert cell["ending"] == retrylab.run(run_checkout_scenario, f"{kind} at {step}").status
    assert cells["drop-response", REQUEST]["ending"] == "broke"
    viewer.children[0].children[0].value = 1
    assert viewer.state.map["name"] != viewer.state.scene["map"]
    assert compute_fault_map(viewer)["drop-response", REQUEST]["ending"] == "held"


def test_fault_map_varies_last_fault_of_two_fault_plan():
    plan = f"refuse at {REQUEST}; crash at shop effect charge #1; seed 3"
    plans = [
        cell["plan"]
        for cell in compute_fault_map(views.fault_picker(run_checkout_scenario, plan=plan)).values()
    ]
    assert plan in plans and all(p.startswith(f"refuse at {REQUEST}; ") for p in plans)


def test_fault_map_pauses_after_time_limit_and_omits_steps_beyond_max_steps(monkeypatch):
    for name, value in {"BATCH_SECONDS": 0, "PAUSE_AFTER_SECONDS": 0, "MAX_STEPS": 2}.items():
        monkeypatch.setattr(fault_map, name, value)
    viewer = views.fault_picker(run_checkout_scenario)
    viewer.handle_request({"do": "map", "turn": ""})
    map_data = viewer.state.map
    assert map_data["paused"] and map_data["due"] == 3 + 10 - 1
    assert map_data["leftOut"] == len(viewer.run.steps) - 2


def test_viewer_replaces_last_fault_of_full_plan_only_at_preceding_steps():
    viewer = views.fault_picker(run_checkout_scenario, plan="crash at shop effect charge", slots=1)
    assert ("refuse", "shop POST /charges #2") not in get_available_faults(viewer)
    viewer.handle_request({"do": "add", "kind": "refuse", "step": REQUEST})
    assert viewer.state.scene["plan"] == f"refuse at {REQUEST}"


def test_viewer_keeps_unreached_fault_in_plan_with_unreached_status():
    viewer = views.fault_picker(run_checkout_scenario, plan="crash at shop redis SET #2")
    assert viewer.state.scene["verdict"]["ending"] == "unreached"
    assert viewer.state.scene["faults"] == [
        {"text": "crash at shop redis SET #2", "reached": False}
    ]


@pytest.mark.parametrize(("pause", "expected_status"), [(6, "broke"), (1, "held")])
def test_viewer_search_uses_control_values_and_fault_kinds(pause, expected_status):
    def run_parameterized_scenario(world, pause=pause):
        return run_checkout_scenario(world, pause)

    viewer = views.fault_picker(
        run_parameterized_scenario, faults=["drop-response"], slots=1, pause=[6, 1]
    )
    viewer.handle_request({"do": "search"})
    scene = viewer.state.scene
    assert scene["notice"]["ending"] == scene["verdict"]["ending"] == expected_status


def test_viewer_draws_run_from_show_and_displays_other_content_below():
    def render_result(run):
        return views.trimmed(run, hide=["redis"]), f"{len(run.effects())} so far"

    viewer = views.fault_picker(run_checkout_scenario, show=render_result)
    assert not any("SET" in row["says"]["what"] for row in get_rows(viewer))
    assert get_rows(viewer)[-1]["keys"], "Redis keys must be listed although their rows are hidden"
    assert "1 so far" in viewer.output.value and "<img" not in viewer.output.value


def test_viewer_clears_diagram_when_show_raises():
    viewer = views.fault_picker(run_checkout_scenario, show=lambda run: 1 / (1 - len(run.plan)))
    viewer.handle_request({"do": "add", "kind": "refuse", "step": REQUEST})
    scene = viewer.state.scene
    assert scene["diagram"] is None and scene["verdict"]["ending"] == "no verdict"
    assert "ZeroDivisionError" in viewer.output.value


def test_mimebundle_contains_widget_and_snapshot():
    bundle = views.fault_picker(run_checkout_scenario)._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "<img" in bundle["text/html"] and "POST /charges" in bundle["text/plain"]


def test_check_imports_no_widget_library_unless_displayed(tmp_path):
    script = tmp_path / "answer.py"
    script.write_text(
        "import sys, retrylab\n"
        "async def charge_once(client, customer, cents):\n"
        "    await client.post('/charges')\n"
        "if __name__ == '__main__':\n"
        "    card = retrylab.check(charge_once)\n"
        "    assert card.run.trace and card._repr_html_() and not any(card._repr_mimebundle_())\n"
        "    print({'ipywidgets', 'anywidget'} & set(sys.modules))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True).strip() == "set()"


def test_fault_map_cell_tries_every_cancellation_variant():
    async def run_cancellation_scenario(world):
        await world.spawn("agent", lambda process: process.effect("mail"))
        assert len(world.effects()) == 1

    def run_plan(plan):
        return retrylab.run(run_cancellation_scenario, plan)

    cells = fault_map.FaultMap(run_plan, retrylab.Plan(), FaultOptions(("cancel",), 1))
    while cells.serialize_cells()["due"]:
        cells.run_batch()
    cell = cells.serialize_cells()["steps"][0]["cells"]["cancel"]
    assert (cell["ending"], cell["plan"]) == ("broke", "cancel midway at agent effect mail #1")
