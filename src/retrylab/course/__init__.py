"""The list of lessons and their exercises. An exercise's module is imported only on demand."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from retrylab.grading.exercises.catalog import CatalogEntry, load_entries
from retrylab.grading.exercises.exercise import Exercise


@dataclass(frozen=True)
class Lesson:
    """A lesson's notebook name (without suffix), title and exercise names."""

    notebook: str
    title: str
    exercises: tuple[str, ...] = ()

    @property
    def number(self) -> str:
        return self.notebook[:2]

    @property
    def core(self) -> bool:
        return self.number < "10"

    def get_module_name(self, exercise_name: str) -> str:
        """Return the name of the module that defines the exercise `exercise_name`."""
        module = "questions" if exercise_name.startswith("q_") else f"check_{exercise_name}"
        return f"retrylab.course.lesson{self.number}.{module}"

    def load_exercises(self) -> list[Exercise]:
        """Import and return this lesson's exercises."""
        return [getattr(import_module(self.get_module_name(name)), name) for name in self.exercises]


LESSONS = (
    Lesson("00_start", "Start here"),
    Lesson(
        "01_lossy_network",
        "The lossy network",
        ("what_happened", "double_charge_plan", "q_exactly_once"),
    ),
    Lesson(
        "02_stateless_stateful",
        "Stateless and stateful tools",
        ("pick_instance", "q_classify_tools"),
    ),
    Lesson("03_retries", "Retries", ("search_with_retry", "retry_budget")),
    Lesson(
        "04_idempotency_keys",
        "Idempotency keys",
        ("charge_once", "submit_expense_once", "q_create_ticket"),
    ),
    Lesson("05_idempotent_servers", "Idempotent servers", ("handle_once",)),
    Lesson("06_crashes_and_leases", "Crashes and leases", ("credit_once", "pay_through_once")),
    Lesson(
        "07_stateful_retries",
        "Retrying against state",
        ("ensure_clone", "run_command_safely", "transfer_in_transaction", "q_transaction_crash"),
    ),
    Lesson("08_mixed_tools", "One harness, three kinds of tool", ("mixed_tool_policy",)),
    Lesson(
        "09_where_state_lives",
        "Where state lives",
        ("externalize_cart", "cached_setup", "q_stateful_everywhere"),
    ),
    Lesson("10_message_bus", "Agents on a message bus", ("consume_safely", "resume_from_log")),
    Lesson(
        "11_durable_workflows", "Durable workflows", ("durable_refund", "q_choose_architecture")
    ),
    Lesson("12_memory_handoff", "Memory and handoff", ("fit_context", "accept_handoff")),
    Lesson("13_guardrails_tracing", "Guardrails and tracing", ("guard_tool_call", "stop_loops")),
    Lesson("14_mcp", "MCP", ("mcp_charge_once",)),
    Lesson("15_agent_frameworks", "Agent frameworks", ("langgraph_charge_once",)),
    Lesson("16_your_own_code", "Your own code"),
    Lesson("17_capstone", "Capstone: the expense agent", ("expense_agent",)),
    Lesson("18_effects_in_sql", "Effects in SQL", ("place_order_once",)),
)


def catalog(files: Iterable[Path] = ()) -> list[CatalogEntry]:
    """Return the course's exercises, then those in `files`, which replace any of the same name."""
    custom_entries = load_entries(files)
    custom_names = {entry.name for entry in custom_entries}
    course_entries = [
        CatalogEntry(
            name, lesson.number, lesson.get_module_name(name), lesson.core, lesson.notebook
        )
        for lesson in LESSONS
        for name in lesson.exercises
        if name not in custom_names
    ]
    return course_entries + custom_entries
