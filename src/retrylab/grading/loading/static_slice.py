"""Select the statements to execute for an answer, by static analysis.

Superseded starters, experiments and statements that cannot affect the answer are excluded.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from retrylab.grading.loading.ast_utils import FUNCTION_NODES, get_dotted_name, walk_executed_nodes
from retrylab.grading.loading.parsing import InvalidSyntax
from retrylab.grading.loading.skipped_calls import is_experiment, is_view, replace_statements
from retrylab.grading.loading.source_locations import is_library_path
from retrylab.grading.loading.statements import PREDEFINED_NAMES, CellStatement, Outline

__all__ = ["StaticSlice"]

# Only through these names and imports can a statement affect anything that it does not name.
_EXTERNAL_ACCESS_NAMES = {"open", "get_ipython", "__import__", "__builtins__"}

Edge = tuple[Iterable[str], ...]
"""A pair (sources, targets): every target name is reachable from any source name."""


class StaticSlice:
    """The statements of `outline` that may contribute to the answer called `name`."""

    def __init__(self, outline: Outline, name: str) -> None:
        self.outline, self.name = outline, name
        self.warnings: list[str] = []
        self.definition = self._select_definition()
        """The statement that defines the answer, or None if the name is never bound."""
        self.is_unfinished = not outline.has_attempt(name)
        self.is_blank = bool(
            self.definition and self.definition.is_blank_starter and self.is_unfinished
        )
        self.answer_calls: list[CellStatement] = []
        """The statements from which a call of the answer was removed. Filled by `statements`."""

    def _select_definition(self) -> CellStatement | None:
        """Return the last definition that is not starter code, and warn about the others."""
        binders = self.outline.get_binding_statements(self.name)
        definitions = [
            statement
            for statement in binders
            if self.name not in statement.uses or statement.is_definition
        ]
        definitions = definitions or binders
        if not definitions:
            return None
        finished = [statement for statement in definitions if not statement.is_unfinished]
        selected = (finished or definitions)[-1]
        format_location = self.outline.format_location
        if selected is not definitions[-1]:
            self.warnings.append(
                f"The unfinished {self.name} at {format_location(definitions[-1])} was skipped, "
                f"and the one at {format_location(selected)} was graded. Delete the unfinished "
                "one: running it replaces your answer."
            )
        previous = [statement for statement in finished[:-1] if not statement.is_dynamic]
        if previous and not self.outline.document.is_history:
            self.warnings.append(
                f"{self.name} is defined more than once (also at {format_location(previous[-1])}). "
                f"The last, at {format_location(selected)}, was graded."
            )
        return selected

    @cached_property
    def required_names(self) -> set[str]:
        """Return the answer's name, and the globals that the answer depends on transitively."""
        return _find_reachable_names(
            [self.name],
            ((statement.binds, statement.uses) for statement in self.outline.statements),
        )

    @cached_property
    def shared_names(self) -> set[str]:
        """Return the user's other globals through which the answer can be mutated."""
        candidate_names = self._user_names - {self.name}
        edges: list[Edge] = []
        for statement in self.outline.statements:
            names = statement.names & candidate_names
            if _is_pure_definition(statement):
                edges.append((names, names & statement.binds))
                continue
            called_names = _find_called_names(statement.walk_executed_nodes())
            if not any(map(self._is_experiment_call, called_names)):
                edges.append((names, names))
        return _find_reachable_names(self.required_names & candidate_names, edges)

    def is_required_statement(self, statement: CellStatement) -> bool:
        """Return whether `statement` is exempt from the timeout for optional statements.

        Library imports and statements that define a required name are exempt.
        """
        binds_required_name = bool(statement.binds & self.required_names)
        if statement.import_path:
            return is_library_path(statement.import_path) or binds_required_name
        return (statement.is_assignment or statement.is_definition) and binds_required_name

    def can_affect_answer(self, statement: CellStatement) -> bool:
        """Return whether skipping `statement` could change the answer."""
        return bool(statement.binds & self.required_names or statement.names & self.shared_names)

    @cached_property
    def statements(self) -> list[CellStatement]:
        """Return the statements to execute, in order, with their experiment calls removed."""
        candidates = list(map(self._strip_experiments, self._drop_superseded_starters()))
        # A statement matters only if a chain of names connects it to the answer or to external
        # state.
        external_names = _EXTERNAL_ACCESS_NAMES | set(self._import_paths)
        tracked_names = self._user_names | external_names
        name_groups = [statement.names & tracked_names for statement in candidates]
        connected_names = _find_reachable_names(
            self.required_names | external_names, ((names, names) for names in name_groups)
        )
        effectful = set()
        used_names = {self.name}
        for statement, names in zip(candidates, name_groups, strict=True):
            if not _is_pure_definition(statement) and (
                statement.is_dynamic or names & connected_names
            ):
                effectful.add(statement)
                used_names |= statement.names
        used_names = _find_reachable_names(
            used_names, ((statement.binds, statement.uses) for statement in candidates)
        )
        selected = [
            statement
            for statement in candidates
            if statement in effectful or statement.binds & used_names
        ]
        if any(statement.is_dynamic for statement in selected):
            return candidates
        return selected

    def _drop_superseded_starters(self) -> Iterator[CellStatement]:
        """Yield the statements, except starter code that would replace a finished definition."""
        finished_names: set[str] = set()
        for statement in self.outline.statements:
            if not statement.is_unfinished:
                finished_names |= statement.binds
            elif statement.binds & finished_names and (
                statement.is_definition or self.name in statement.binds
            ):
                continue
            yield statement

    def _strip_experiments(self, statement: CellStatement) -> CellStatement:
        skipped_calls: set[str] = set()

        def should_skip_statement(node: ast.stmt) -> bool:
            if isinstance(node, ast.Import | ast.ImportFrom):
                return (
                    node is statement.node
                    and is_view(statement.import_path)
                    and not statement.is_dynamic
                )
            names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
            if any(
                name_node.id in self.shared_names
                or (name_node.id == self.name and _is_store(name_node))
                for name_node in names
            ):
                return False
            experiments = {
                call
                for call in _find_called_names(walk_executed_nodes(node))
                if call in self._experiment_wrappers or self._is_experiment_call(call)
            }
            skipped_calls.update(experiments)
            return bool(experiments)

        if (
            isinstance(statement.node, InvalidSyntax)
            or not statement.code
            or statement.is_definition
        ):
            return statement
        node = replace_statements(statement.node, should_skip_statement)
        if node is statement.node:
            return statement
        if any(call == self.name or call in self._experiment_wrappers for call in skipped_calls):
            self.answer_calls.append(statement)
        file, flags = statement.code.co_filename, statement.code.co_flags
        return CellStatement.from_node(statement.index, statement.cell, node, file, flags)

    def _is_experiment_call(self, call: str) -> bool:
        """Return whether `call` names the answer, `check`, `run`, `explore` or a view."""
        return call == self.name or is_experiment(self.resolve_import_path(call))

    def resolve_import_path(self, dotted_name: str) -> str:
        """Expand the imported name that starts `dotted_name`, as in "rl.run" to "retrylab.run".

        Return "" if `dotted_name` does not start with an imported name.
        """
        root, dot, rest = dotted_name.partition(".")
        return self._import_paths[root] + dot + rest if root in self._import_paths else ""

    @cached_property
    def _experiment_wrappers(self) -> set[str]:
        """Return the names of the functions that run experiments and cannot affect the answer."""
        calls = {
            statement.node.name: _find_called_names(ast.walk(statement.node))
            for statement in self.outline.statements
            if isinstance(statement.node, FUNCTION_NODES) and not self.can_affect_answer(statement)
        }
        direct = [
            name for name, callees in calls.items() if any(map(self._is_experiment_call, callees))
        ]
        return _find_reachable_names(direct, ((callees, [name]) for name, callees in calls.items()))

    @cached_property
    def _import_paths(self) -> dict[str, str]:
        """Return the full dotted path of each imported name."""
        paths: dict[str, str] = {}
        for statement in self.outline.statements:
            if isinstance(statement.node, InvalidSyntax):
                continue
            for node in ast.walk(statement.node):
                if isinstance(node, ast.ImportFrom):
                    for alias in node.names:
                        paths[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                elif isinstance(node, ast.Import):
                    for alias in node.names:
                        package = alias.name.partition(".")[0]
                        paths[alias.asname or package] = alias.name if alias.asname else package
        return paths

    @cached_property
    def _user_names(self) -> set[str]:
        """Return the globals that are neither predefined nor imported from a library."""
        names: set[str] = set()
        for statement in self.outline.statements:
            names |= statement.binds
            names |= statement.uses - PREDEFINED_NAMES
        library_names = {name for name, path in self._import_paths.items() if is_library_path(path)}
        return names - library_names


def _is_pure_definition(statement: CellStatement) -> bool:
    """Return whether `statement` has no effect other than binding its name."""
    if isinstance(statement.node, FUNCTION_NODES):
        return not statement.node.decorator_list and not _find_called_names(
            statement.walk_executed_nodes()
        )
    return (
        bool(statement.import_path)
        and is_library_path(statement.import_path)
        and not statement.is_dynamic
    )


def _find_called_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {get_dotted_name(node.func) for node in nodes if isinstance(node, ast.Call)}


def _is_store(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _find_reachable_names(start: Iterable[str], edges: Iterable[Edge]) -> set[str]:
    """Return the names that are reachable from `start`, following each edge at most once."""
    successors: dict[str, list[list[str]]] = defaultdict(list)
    for sources, targets in edges:
        unvisited_targets = list(targets)
        for source in sources:
            successors[source].append(unvisited_targets)
    reachable, pending = set(), list(start)
    while pending:
        name = pending.pop()
        reachable.add(name)
        for unvisited_targets in successors.pop(name, ()):
            pending += unvisited_targets
            unvisited_targets.clear()
    return reachable
