"""The reference fix of each lesson's "Your turn" cell, and the evaluation of such a cell."""

import ast
import json
from pathlib import Path
from typing import NamedTuple

from retrylab.core.results import Exploration, Run


class Fix(NamedTuple):
    """The replacement of `old` by `new` that makes a "Your turn" cell hold."""

    old: str
    new: str


FIX_BY_LESSON = {
    "01": Fix(
        'outcomes[-1] == "ConnectError"', 'all(outcome == "ConnectError" for outcome in outcomes)'
    ),
    "02": Fix(
        'hit_counts[request.headers["session"]]  # fix this\n'
        '        hit_counts[request.headers["session"]] += 1',
        'int(request.query_params["seen"])',
    ),
    "03": Fix("[0.5, 1], [1, 2, 4, 8]", "[], [1, 2, 4]"),
    "04": Fix("return str(uuid.uuid4())", 'return f"order-{order_number}"'),
    "05": Fix(
        'return await redis.set(f"report:{night}", "taken", nx=True, ex=DAY)',
        "token = uuid.uuid4().hex\n"
        '    stored = await redis.set(f"report:{night}", token, nx=True, get=True, ex=DAY)\n'
        "    return stored in (None, token)",
    ),
    "06": Fix(
        "return redis.call('DEL', KEYS[1])",
        "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end",
    ),
    "07": Fix("mkdir out && echo v2 >> out/version", "mkdir -p out && echo v2 > out/version"),
    "08": Fix('kind="stateless-read"', 'kind="stateless-write", keyed=True'),
    "09": Fix(
        "await asyncio.sleep(seconds)",
        "for _ in range(3):\n"
        "        await asyncio.sleep(seconds / 3)\n"
        "        await harness.keep_alive(session)",
    ),
}


class YourTurnCell(NamedTuple):
    """The source of a "Your turn" cell, and the definitions of the cells before it."""

    path: Path
    source: str
    definitions: list[ast.stmt]

    @property
    def lesson(self) -> str:
        return self.path.name[:2]

    def evaluate_source(self, source: str) -> Run | Exploration:
        """Execute the definitions and `source`, and return the value of its last expression."""
        *statements, last_statement = ast.parse(source).body
        namespace = {"__name__": "page"}
        module = ast.Module(self.definitions + statements, [])
        exec(compile(module, self.path.name, "exec"), namespace)
        expression = ast.Expression(last_statement.value)
        return eval(compile(expression, self.path.name, "eval"), namespace)


def is_definition(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign | ast.AugAssign):
        return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(
        statement,
        ast.Import | ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef,
    )


def read_your_turn_cells(root: Path) -> list[YourTurnCell]:
    """Return the cells that are tagged your-turn in the lessons of the repository at `root`."""
    your_turn_cells = []
    for path in sorted(root.glob("notebooks/*.ipynb")):
        cells = json.loads(path.read_bytes())["cells"]
        code_cells = [cell for cell in cells if cell["cell_type"] == "code"]
        sources = ["".join(cell["source"]) for cell in code_cells]
        for index, cell in enumerate(code_cells):
            if "your-turn" in cell["metadata"].get("tags", []):
                statements = ast.parse("\n".join(sources[:index])).body
                definitions = list(filter(is_definition, statements))
                your_turn_cells.append(YourTurnCell(path, sources[index], definitions))
    return your_turn_cells
