import retrylab
from retrylab import views
from retrylab.views.palette import GREEN, RED

UNREACHED_FAULT = "crash at agent effect mail #2"


async def run_mail_scenario(world):
    await world.spawn("agent", lambda process: process.effect("mail"))


def build_views(result):
    return [result, views.table([{"verdict": result}])]


def test_run_with_unreached_fault_is_not_displayed_as_held():
    run = retrylab.run(run_mail_scenario, UNREACHED_FAULT, strict=False)
    for view in build_views(run):
        assert "never reached" in repr(view) and "held" not in repr(view).lower()
        html = view._repr_html_()
        assert "never reached" in html and GREEN not in html and "held." not in html.lower()
    assert UNREACHED_FAULT in repr(run) and UNREACHED_FAULT in repr(views.picture(run))


def test_run_with_injected_fault_is_displayed_as_held():
    for view in build_views(retrylab.run(run_mail_scenario, "crash at agent effect mail #1")):
        assert "held" in repr(view).lower() and GREEN in view._repr_html_()


def test_search_without_verdict_uses_neither_pass_nor_failure_colour():
    for view in build_views(retrylab.explore(run_mail_scenario, max_schedules=2)):
        html = view._repr_html_()
        assert ">?<" in html and GREEN not in html and RED not in html
