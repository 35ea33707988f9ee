import json
import sys
from dataclasses import replace

import pytest

from retrylab.grading.loading import dynamic_slice
from retrylab.grading.loading.loader import Loader, LoadError
from retrylab.grading.loading.statements import Outline
from retrylab.grading.loading.static_slice import StaticSlice
from retrylab.grading.submissions.notebook import Document

USES_X = "def f():\n    return X"
USES_LIST = "X = []\ndef f():\n    return sum(X)"
RETURNS_SEVEN = "def f():\n    return 7"


def create_loader(*cells, directory=None):
    return Loader(
        StaticSlice(Outline(replace(Document.from_sources(*cells), directory=directory)), "f")
    )


def load_and_call_answer(*cells):
    loader = create_loader(*cells)
    with loader.activate_environment():
        loader.prepare_answer()
        loader()
        return loader()()


def test_answer_calling_redis_eval_does_not_depend_on_failed_unused_import():
    failed_import = "from retrylab.course.lesson09.workload import workload"
    answer = "def f(redis=None):\n    return redis.eval('return 1', 0) if redis else 7"
    assert load_and_call_answer(failed_import, answer, "def measure():\n    return workload()") == 7


DEPENDENCY_CASES = {
    "the builtin eval": ["X = 7", "def f():\n    return eval('X')"],
    "a constant in another cell": ["X = 7", USES_X],
    "a constant below": [USES_X, "X = 7"],
    "the last binding": ["X = 1", USES_X, "X = 7"],
    "a default, bound when it was": ["X = 7", "def f(x=X):\n    return x", "X = 1"],
    "an augmented assignment": ["X = 3", "X += 4", USES_X],
    "unpacking": ["_, X = 1, 7", USES_X],
    "a method call": [USES_LIST, "X.append(7)"],
    "a subscript": ["X = {}", "X['n'] = 7", "def f():\n    return X['n']"],
    "a loop": [USES_LIST, "for n in (3, 4):\n    X.append(n)"],
    "a set-up function": ["def setup():\n    global X\n    X = 7", "setup()", USES_X],
    "set-up that returns": [USES_LIST, "def add():\n    X.append(7)", "done = add()"],
    "set-up of an argument": [USES_LIST, "def fill(xs):\n    xs.append(7)", "fill(X)"],
    "set-up through an alias": [USES_LIST, "same = X", "same.append(7)"],
    "set-up through a view of an array": [
        "import numpy\nX = numpy.zeros(2)",
        "view = X[:1]\nview += 7",
        "def f():\n    return X[0]",
    ],
    "set-up of what an array holds": [
        "import numpy\nX = {}\nholder = numpy.array([X])",
        "holder[0]['n'] = 7",
        "def f():\n    return X['n']",
    ],
    "set-up through a weak reference": [
        "import weakref\nX = set()\nweak = weakref.ref(X)",
        "weak().add(7)",
        "def f():\n    return sum(X)",
    ],
    "code that is swapped": ["def f():\n    return 1", "f.__code__ = (lambda: 7).__code__"],
    "a docstring that is set": ["def f():\n    return int(f.__doc__)", "f.__doc__ = '7'"],
    "a registering decorator": [
        "R = []\ndef register(g):\n    R.append(g)\n    return g",
        "@register\ndef seven():\n    return 7",
        "def f():\n    return R[0]()",
    ],
    "singledispatch": [
        "from functools import singledispatch\n@singledispatch\ndef g(x):\n    return 0",
        "@g.register\ndef _(x: int):\n    return 7",
        "def f():\n    return g(1)",
    ],
    "try and except": ["try:\n    from absent import X\nexcept ImportError:\n    X = 7", USES_X],
    "a condition": ["X = 1", "if X:\n    X = 7", USES_X],
    "a star import": ["from math import *", "def f():\n    return floor(7.5)"],
    "one import of several": ["import absent, math", "def f():\n    return math.floor(7.5)"],
    "two submodules": [
        "import xml.dom\nimport xml.sax",
        "def f():\n    return xml.dom.Node.PROCESSING_INSTRUCTION_NODE",
    ],
    "an import that fails and was not needed": [
        "try:\n    import absent\nexcept ImportError:\n    absent = None",
        "def f():\n    return 1 if absent else 7",
    ],
    "the environment": [
        "import os\nos.environ['RETRYLAB_TEST'] = '7'",
        "def f():\n    return int(os.environ.pop('RETRYLAB_TEST'))",
    ],
    "cells in reverse": [USES_X, "X = g() + 1", "def g():\n    return Y", "Y = 6"],
    "a decorator below": ["@same\n" + RETURNS_SEVEN, "def same(g):\n    return g"],
    "wrapping afterwards": ["def f():\n    return 6", "f = (lambda g: lambda: g() + 1)(f)"],
    "another name for it": ["def mine():\n    return 7", "f = mine"],
    "a wrapper of the old one": ["def f():\n    return 6", "g = f", "def f():\n    return g() + 1"],
    "a dataclass": [
        "from __future__ import annotations\nfrom dataclasses import dataclass",
        "@dataclass\nclass P:\n    n: int = 7",
        "def f(unused: Missing = None):\n    return P().n",
    ],
    "pydantic with a forward reference": [
        "from pydantic import BaseModel",
        "class A(BaseModel):\n    b: 'B'",
        "class B(BaseModel):\n    n: int",
        "def f():\n    return A(b={'n': '7'}).b.n",
    ],
    "an awaited constant": ["import asyncio", "X = await asyncio.sleep(0, 7)", USES_X],
    "magics": ["%load_ext x\n!echo it's (\nfiles = !ls\nlen?\nX = 7", "%%time\n" + USES_X],
    "a magic over two lines": ["!pip install \\\n   x\nX = 7", USES_X],
    "an exported magic": ["get_ipython().run_cell_magic('time', '', 'X = 7')", USES_X],
    "a timed assignment": ["%time X = 7", USES_X],
    "a line that only looks like a magic": ["X = (15\n% 8)\n!ls", USES_X],
    "a cell of shell": ["X = 7", "%%bash\nX=1", USES_X],
    "an indented cell": ["  X = 7\n  def f():\n      return X"],
    "a syntax error in an adjacent statement": ["def g(:\n    pass\n\nX = 7\nprint(X\n" + USES_X],
    "a string beside a typo": ['X = len("""\nabcde\n""")\nnot python at all\n' + USES_X],
    "a typo that is fixed below": ["def f(:", RETURNS_SEVEN],
    "a leftover starter below": [RETURNS_SEVEN, "def f():\n    raise NotImplementedError"],
    "a leftover starter above": ["def f():\n    ...", RETURNS_SEVEN],
    "a helper's leftover starter": [
        "def g():\n    return 7",
        "def g():\n    raise NotImplementedError",
        "def f():\n    return g()",
    ],
    "a loop's variable": ["X = 1", USES_X, "for X in (5, 7):\n    print(X)"],
    "a sweep of checks": [
        "import retrylab\nX = 1",
        USES_X,
        "for X in (5, 7):\n    r = retrylab.check('f')\n    print(f'{r.ok:5}', r.message[:9])",
    ],
    "a sweep in a function": [
        "from retrylab import check\nX = 7",
        USES_X,
        "def trial(n):\n    global X\n    old, X = X, n\n    check(f)\n    X = old\ntrial(1)",
    ],
    "an alias of a part": ["T = {'x': []}\nx = T['x']\nx.append(7)", "f = lambda: T['x'][0]"],
    "a part that is filled later": [USES_LIST, "a = []\nY = [a]\na.append(7)", "X = Y[0]"],
    "a bound method": [USES_LIST, "add = X.append", "add(7)"],
    "a part of a long list": [
        "T = [[] for _ in range(999)]\nX = T[500]",
        "T[500].append(7)",
        "def f():\n    return sum(X)",
    ],
    "a change inside a print": [USES_LIST, "X += [7, 1]", "print('removed', X.pop())"],
    "an iterator": ["X = iter([1, 7])", "next(X)", "def f():\n    return next(X)"],
    "a generator": ["X = (n for n in [1, 7])", "next(X)", "def f():\n    return next(X)"],
    "a closure": [
        "def make():\n    n = 6\n    def up():\n        nonlocal n\n        n += 1\n"
        "    return up, lambda: n",
        "up, f = make()",
        "up()",
    ],
    "an attribute of the answer": ["def f():\n    return f.n", "f.n = 7"],
    "an instance": ["class C:\n    n = 1\nc = C()", "setattr(c, 'n', 7)", "f = lambda: c.n"],
    "a registry of subclasses": [
        "class R:\n    all = []\n    def __init_subclass__(c):\n        R.all.append(c)",
        "class A(R):\n    def n(self):\n        return X",
        "X = 7\ndef f():\n    return R.all[0]().n()",
    ],
    "__subclasses__": [
        "class R: pass",
        "class A(R):\n  n = 7",
        "f = lambda: R.__subclasses__()[0].n",
    ],
    "save and restore": [
        "X = 7",
        USES_X,
        "old = X\nX = 1\ntry:\n    print(f())\nfinally:\n    X = old",
    ],
    "a main guard": ["if __name__ == '__main__':\n    X = 7", USES_X],
    "a loop that fails midway": [USES_LIST, "for n in (3, 4, 'x'):\n    X.append(n + 0)"],
    "a failed rebinding": ["X = 7", "X = 1 / 0", USES_X],
    "a deletion": ["X = 1\nmax = 0", "del max", "def f():\n    return max(X, 7)"],
    "globals()": ["for k in 'XY':\n    globals()[k] = 7", USES_X],
    "globals() in the answer": ["def rule():\n    return 7", "f = lambda: globals()['rule']()"],
    "exec": ["n = 7", "exec('X = n')", USES_X],
    "a walrus": ["[X := n for n in (1, 7)]", USES_X],
    "a thread": [
        USES_LIST,
        "import threading\nt = threading.Thread(target=lambda: X.append(7))\nt.start()\nt.join()",
    ],
    "an awaited set-up": [USES_LIST, "async def setup():\n    X.append(7)", "await setup()"],
    "asyncio.run": [USES_LIST, "import asyncio\nasync def s():\n    X.append(7)\nasyncio.run(s())"],
    "the value of a run": [
        "import retrylab\nasync def s(world):\n    return 7",
        "X = retrylab.run(s).value",
        USES_X,
    ],
    "a long sleep": ["import time\ntime.sleep(600)\nX = 7", USES_X],
    "a patched library": ["import math\nmath.floor = None", "f = lambda: math.floor(7.5)"],
    "%%writefile": ["%%writefile mine.py\nX = 7", "from mine import X", USES_X],
    "%%writefile, below": ["from mine import X", USES_X, "%%writefile mine.py\nX = 7"],
    "%%writefile -a": ["%%writefile m.py\nX = 3", "%%writefile -a m.py\nX += 4", "%run m", USES_X],
    "%run -i": ["%%writefile m.py\nX = n + 1", "n = 6\n%run -i m.py", USES_X],
    "%env": ["n = 7\n%env RETRYLAB_N=$n", "import os\nf = lambda: int(os.getenv('RETRYLAB_N'))"],
    "%cd": ["%%writefile a/n.txt\n7", "%cd a", "def f():\n    return int(open('n.txt').read())"],
    "a setting of a module": [
        "%%writefile m.py\nX = 1",
        "import m\nm.X = 7",
        "def f():\n    import m\n    return m.X",
    ],
    "an import that registers": [
        "%%writefile m.py\nX = []",
        "%%writefile more.py\nimport m\nm.X.append(7)",
        "from m import X\nimport more",
        "def f():\n    return sum(X)",
    ],
    "a sys.path entry that is removed": [
        "%%writefile lib/m.py\nX = 7",
        "import sys\nsys.path.insert(0, 'lib')\nfrom m import X\nsys.path.pop(0)",
        USES_X,
    ],
    "a file that is appended to, read and removed": [
        "import os\nprint(7, file=open('n', 'a'), flush=True)",
        "X = int(open('n').read())\nos.remove('n')",
        USES_X,
    ],
    "a seeded random": [
        "import random\nrandom.seed(7)\nprint(random.random())",
        "def f():\n    r = random.Random(7)\n    r.random()\n"
        "    return 7 * (r.random() == random.random())",
    ],
    "non-ASCII names": ["größe = 7", "def f():\n    return größe"],
}


@pytest.mark.parametrize("cells", DEPENDENCY_CASES.values(), ids=DEPENDENCY_CASES)
def test_loader_executes_dependencies_of_answer(cells):
    assert load_and_call_answer(*cells) == 7


@pytest.fixture
def count_probe_calls(monkeypatch):
    """Return a function that counts `probe()` calls in `prepare_answer` and three later loads."""

    def count_probe_calls(cell):
        calls = []
        monkeypatch.setattr(json, "probe", lambda *_: calls.append(1), raising=False)
        setup = "import json, os, retrylab\nX = [7]\nfor i in []: X.append(i)"
        answer = "def f():\n    local = os.sep\n    return sum(X)"
        loader = create_loader(setup, answer, cell)
        with loader.activate_environment():
            loader.prepare_answer()
            first = len(calls)
            assert [loader()() for _ in range(3)] == [7] * 3
        return first, len(calls) - first

    return lambda cell: count_probe_calls(cell.replace("probe(", "json.probe("))


@pytest.mark.parametrize(
    "experiment",
    [
        "print(f(), probe())",
        "retrylab.check(probe())",
        "for n in (1, 2):\n    r = retrylab.explore(probe(n))",
        "from retrylab import views\nviews.table(probe())",
        "import matplotlib.pyplot as plt\nplt.plot(probe())",
        "while True:\n    X.append(probe())",
        "def main():\n    print(probe(f()))\nmain()",
        "if __name__ == '__main__':\n    assert f() == probe()",
    ],
)
def test_loader_skips_experiments(experiment, count_probe_calls):
    assert count_probe_calls(experiment) == (0, 0)


@pytest.mark.parametrize(
    "cell",
    [
        "probe()",
        "local = probe()",
        "print(X, probe())",
        "y = [probe(X)]\ny.append(1)\nprint(y)",
        "for n in X:\n    probe(n)",
        "await probe(X)",
        "os._exit(probe())",
        "import random\nrandom.seed(1)\nbig = [random.random() for _ in range(10**6)], probe()",
    ],
)
def test_loader_executes_unrelated_cell_once_without_output(cell, count_probe_calls, capsys):
    assert count_probe_calls(cell) == (1, 0)
    assert capsys.readouterr().out == ""


def test_loader_skips_statements_that_cannot_affect_answer():
    assert load_and_call_answer("n = 9**9**9**9\nprint(n)", "import this", RETURNS_SEVEN) == 7
    assert "this" not in sys.modules


def test_dependency_recording_cost_is_linear_in_cell_count(monkeypatch):
    def count_compared_referents(cell_count):
        sizes = []
        get_referents = dynamic_slice._get_referents

        def record_referents(*arguments):
            referents = get_referents(*arguments)
            sizes.append(len(referents or ()))
            return referents

        with monkeypatch.context() as patch:
            patch.setattr(dynamic_slice, "_get_referents", record_referents)
            assert load_and_call_answer(USES_LIST, *["X.append(1)"] * cell_count) == cell_count
        return sum(sizes) + len(sizes)

    assert count_compared_referents(2000) < 2 * count_compared_referents(1000)


def test_loader_uses_copy_of_sibling_and_parent_files(tmp_path):
    directory = tmp_path / "work"
    (directory / "data").mkdir(parents=True)
    (directory / "data" / "n.json").write_text("3")
    (directory / "log").write_text("once")
    (tmp_path / "above.py").write_text("Y = 4")
    (tmp_path / "outside").write_text("once")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    loader = create_loader(
        "import json, os, shutil, sys\nsys.path.append('..')\nfrom above import Y",
        "with open('data/n.json') as file:\n    X = json.load(file) + Y",
        f"with open({str(tmp_path / 'outside')!r}, 'a') as file:\n    file.write('again')",
        f"open('log', 'a').write('again')\nshutil.rmtree({str(directory)!r})",
        USES_X,
        directory=directory,
    )
    with loader.activate_environment():
        loader.prepare_answer()
        assert loader()() == 7
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert "cell 3, line 1 would change outside" in loader.warnings[0]


def test_loader_creates_new_globals_for_each_load():
    loader = create_loader("X = []\ndef f():\n    X.append(1)\n    return len(X)")
    with loader.activate_environment():
        loader.prepare_answer()
        first, second = loader(), loader()
    assert (first(), first(), second()) == (1, 2, 1)


def test_loader_reimports_sibling_module_without_modifying_directory(tmp_path):
    (tmp_path / "my_helpers.py").write_text("X = []")
    source = "from my_helpers import X\ndef f():\n    X.append(1)\n    return len(X)"
    loader = create_loader(source, directory=tmp_path)
    with loader.activate_environment():
        loader.prepare_answer()
        assert (loader()(), loader()()) == (1, 1)
    assert "my_helpers" not in sys.modules
    assert [path.name for path in tmp_path.iterdir()] == ["my_helpers.py"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["", "def f():\n    return 1 +"], "cell 2, line 2 has a syntax error"),
        ([RETURNS_SEVEN, "def f(:\n    return 7"], "cell 2, line 1 has a syntax error"),
        (["def f():\n    await g()"], "write `async def` in place of `def`"),
        (["def f():\n    x = 1\nreturn x"], "line 3 has a syntax error"),
        (["def f():\n    x = 1\nx += 1\n    return x"], "line 4 has a syntax error"),
        (["X = = 7", USES_X], "cell 1, line 1 has a syntax error"),
        (["\nX = 1 / 0", USES_X], "cell 1, line 2 raised ZeroDivisionError"),
        (["X = Y", "Y = X", USES_X], "raised NameError"),
        (["import absent", "X = absent.n", USES_X], "cell 1, line 1 raised ModuleNotFoundError"),
        (["X = input()", USES_X], "require keyboard input"),
        (["import sys", "X = sys.exit(1)", USES_X], "cell 2, line 1 called sys.exit()"),
    ],
)
def test_loader_raises_with_location_when_required_statement_fails(cells, message):
    with pytest.raises(LoadError) as exception_info:
        load_and_call_answer(*cells)
    assert message in str(exception_info.value)


def test_loader_warns_and_continues_when_mutation_fails():
    loader = create_loader("X = [7]\ndef f():\n    return sum(X)", "X.remove(1)")
    with loader.activate_environment():
        assert loader.prepare_answer()() == 7
    assert "cell 2, line 1 raised ValueError" in loader.warnings[0]


def test_loader_uses_last_definition_and_warns():
    cells = ["def f():\n    return 1", RETURNS_SEVEN]
    assert load_and_call_answer(*cells) == 7
    (warning,) = StaticSlice(Outline(Document.from_sources(*cells)), "f").warnings
    assert "more than once" in warning and "cell 1" in warning and "cell 2" in warning


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("print(", "syntax error"),
        ("while True:\n    pass", "an endless loop"),
        ("sys.exit(1)", "sys.exit()"),
        ("os._exit(1)", "os._exit()"),
        ("name = input()", "input()"),
        ("raise ValueError('no')", "raises ValueError"),
        ("!ls", "magics"),
    ],
)
def test_find_warnings_reports_problem_in_unrelated_cell(cell, expected):
    (warning,) = Outline(Document.from_sources(RETURNS_SEVEN, cell)).find_warnings()
    assert "cell 2" in warning and expected in warning
