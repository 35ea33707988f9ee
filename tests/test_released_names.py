"""Tests that the names in released docs, released notebooks and docs/api.md are never removed."""

import inspect
import re

import pytest

import retrylab

IMPORTED = """
retrylab: Case Exploration Plan PlanError Process Run Violation World agents check course exercise
    explore idempotency live retry run tools views
retrylab.agents: approvals bus context embeddings guardrails handoff loop memory model notes replay
    scripted threads tracing
retrylab.agents.approvals: Approvals Waiting
retrylab.agents.bus: Bus DelegationFailed
retrylab.agents.context: fit tokens
retrylab.agents.embeddings: Embedder Unavailable
retrylab.agents.guardrails: audited rate_limited stop_repeats validated
retrylab.agents.handoff: Action Decision Handoff review
retrylab.agents.loop: OutOfTurns ToolError run_agent unanswered
retrylab.agents.memory: Memory
retrylab.agents.model: Message Model ToolCall
retrylab.agents.notes: Notes
retrylab.agents.replay: Diverged replay_model replay_tools
retrylab.agents.scripted: Call scripted
retrylab.agents.threads: Conflict Thread
retrylab.agents.tracing: Recorder TracedTransport traced_app traced_model traced_tools
retrylab.course: checking lesson01 lesson03 lesson04 lesson07 lesson09 lesson10 lesson12 lesson14
    lesson15 lesson17
retrylab.course.checking: progress
retrylab.course.lesson01: two_customers
retrylab.course.lesson03: storm
retrylab.course.lesson04: open_expenses open_shop
retrylab.course.lesson07: BANK
retrylab.course.lesson09.scaffold: Placement workload
retrylab.course.lesson10.scaffold: DAY act open_provider
retrylab.course.lesson11.scaffold: DAY act open_provider
retrylab.course.lesson12.scaffold: DAY Desk
retrylab.course.lesson14: require_frameworks
retrylab.course.lesson15: checkpoints node require_frameworks
retrylab.course.lesson15.checkpoints: CheckpointDatabase
retrylab.course.lesson15.node: NoNode install
retrylab.course.lesson15.scaffold: brief open_model open_provider send_refund
retrylab.course.lesson17: office
retrylab.course.lesson17.office: SITUATIONS TOOLS office
retrylab.course.lesson17.scaffold: SITUATIONS TOOLS office
retrylab.idempotency: Claim IdempotencyMiddleware InFlight KeyReused KeyStore
retrylab.live: LiveError World run
retrylab.retry: Backoff Breaker Budget GaveUp Outcome is_transient outcome_of retry retry_after
retrylab.tools: Context Harness Policy Result Tool ToolError affinity lab tool tool_app
retrylab.tools.lab: Database begin_transaction clone commit execute_sql find_expense_report
    inspect_clone open_terminal_session open_workspace remove_clone run_command search_docs
    send_email submit_expense_report submit_legacy_report
retrylab.views: Chart deliveries fault_picker grid picture playground side_by_side table trimmed
    waterfall
retrylab.views.deliveries: deliveries
retrylab.views.grid: Cell grid
retrylab.views.waterfall: waterfall
"""

CLIENTS = "client transport redis connect_redis blocking_redis blocking_transport note"
MEMBERS = {
    "world": f"serve spawn settle effects requests trace now {CLIENTS}",
    "process": f"effect step on_crash name {CLIENTS}",
    "service": "instances add kill",
    "job": "kill starts",
    "run": "ok message cause plan value trace steps effects requests output error traceback "
    "unreached live",
    "exploration": "ok message schedules counterexample",
    "plan": "parse faults seed __len__",
    "event": "time kind lane text to fault data __getitem__",
}
ARGUMENTS = {
    "run": "scenario plan strict seed rates max_steps echo",
    "explore": "scenario max_faults faults seed delay stall repeats max_schedules max_steps echo "
    "progress",
    "live.run": "scenario plan strict timeout fake_redis max_steps echo",
    "live.World.url": "service faults name",
    "World.serve": "name make_app instances route faults",
    "World.spawn": "name main faults",
    "World.client": "service timeout faults name options",
    "World.transport": "service faults name",
    "World.connect_redis": "decode_responses",
    "World.blocking_redis": "decode_responses",
    "World.blocking_transport": "service faults",
    "Process.step": "name seconds",
    "Violation": "message at",
}


@pytest.mark.parametrize(("module", "names"), re.findall(r"(\S+):(.*(?:\n .*)*)", IMPORTED))
def test_released_names_are_importable(module, names):
    exec(f"from {module} import {', '.join(names.split())}", {})


def test_documented_members_exist():
    objects = {}

    async def main(process):
        objects["process"] = process
        await process.effect("mail")

    async def run_sample_scenario(world):
        objects.update(world=world, service=world.serve("shop", lambda process: lambda *asgi: None))
        objects["job"] = world.spawn("agent", main)
        await objects["job"]

    run = retrylab.run(run_sample_scenario)
    assert run.ok
    objects.update(run=run, plan=run.plan, event=run.trace[0])
    objects["exploration"] = retrylab.explore(run_sample_scenario, 0)
    for object_name, members in MEMBERS.items():
        assert set(members.split()) <= set(dir(objects[object_name])), object_name


@pytest.mark.parametrize("name", ARGUMENTS)
def test_documented_parameters_exist(name):
    function = eval(name, {n: getattr(retrylab, n) for n in [*retrylab.__all__, "live"]})
    assert set(ARGUMENTS[name].split()) <= set(inspect.signature(function).parameters)
