"""Compare the loader with plain execution, on generated notebooks."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from retrylab.grading.loading.loader import Loader
from retrylab.grading.loading.statements import Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.submissions.notebook import Document

SETUP_CELL = """
import random
a, b = [0], [1]
c = [2]
d = [3]
table = {"k": [4]}
hooks = []
class Box:
    items = [5]
box = Box()
def step(): pass
random.seed(0)
"""
# In each template, X, Y and Z are replaced with list variables, and N with a number.
STATEMENT_TEMPLATES = [
    "X = [N]",
    "X = Y",
    "X = list(Y)",
    "X, Y = Y, X",
    "X += [N]",
    "X = Y + Z",
    "X.append(N)",
    "X.append(len(Y))",
    "print(X.pop(), Y)",
    "X[:] = Y[-2:]",
    "X[N] = sum(Y)",
    "table['k'] = X",
    "X = table['k']",
    "table['k'].append(N)",
    "box.items = X",
    "X = Box.items",
    "box.items.append(N)",
    "for X in (Y, Z):\n    X.append(N)",
    "for i in range(N):\n    X.append(i)",
    "if len(X) > N:\n    Y = Z",
    "if __name__ == '__main__':\n    X = [N, *Y]",
    "while len(X) > N:\n    X.pop()",
    "old = X\nX = []\ntry:\n    Y.append(1 // N)\nfinally:\n    X = old",
    "def step():\n    global X\n    X = [*Y, N]",
    "def step(into=X):\n    into.append(len(Y))",
    "step()",
    "hooks.append(step)",
    "hooks.append(lambda: X.append(N))",
    "@hooks.append\ndef _():\n    X.extend(Y[:1])",
    "for hook in hooks:\n    hook()",
    "class Sub(Box):\n    X.append(N)",
    "globals()['a'] = X",
    "random.seed(N)",
    "X.append(random.randrange(99))",
    "print(random.random())",
    "raise ValueError(X)",
]
RESULT_TEMPLATES = [
    "X",
    "[X, Y, X is Y]",
    "table",
    "box.items",
    "[step(), X]",
    "[h() or X for h in hooks]",
]


@st.composite
def generate_source(draw, templates):
    text = draw(st.sampled_from(templates))
    for letter in "XYZ":
        text = text.replace(letter, draw(st.sampled_from("abcd")))
    return text.replace("N", str(draw(st.integers(0, 3))))


def execute_cells(cells):
    namespace = {"__name__": "__main__", "print": lambda *_: None}
    for cell in cells:
        try:
            exec(cell, namespace)
        except (IndexError, ValueError, ZeroDivisionError):
            continue
    return namespace["answer"]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.lists(generate_source(STATEMENT_TEMPLATES), min_size=6, max_size=20),
    generate_source(RESULT_TEMPLATES),
    st.integers(0, 20),
)
def test_loader_matches_plain_execution_on_every_load(cells, result, answer_index):
    cells.insert(answer_index, f"def answer():\n    return {result}, random.random()")
    cells.insert(0, SETUP_CELL)
    random_state = random.getstate()
    expected = execute_cells(cells)()
    random.setstate(random_state)
    loader = Loader(StaticSlice(Outline(Document.from_sources(*cells)), "answer"))
    with loader.activate_environment():
        loader.prepare_answer()
        assert [loader()(), loader()()] == [expected, expected]
