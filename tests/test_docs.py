"""Every Python example in the README and the manual runs, and every relative link resolves.

A page's `python` blocks run in order in one namespace, in their own process and directory.

- A block may use `await` at its top level.
- The `test_` functions that a block defines are run by pytest, before the next block.
- A block whose first line is `# name.py` is saved under that name too, for later ones to import.
- A `text` block directly after one is what it prints. In it, `...` stands for anything.
- On the line before a block, `<!-- fails -->` says that it or its tests must fail an assertion,
  and `<!-- not run: the reason -->` that it is a fragment.
"""

import ast
import asyncio
import inspect
import io
import re
import subprocess
import sys
import textwrap
import types
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(
    r"^(?: *<!-- (?P<mark>fails|not run: [^\n]+) -->\s*?\n)?"
    r" *(?P<ticks>```+) *(?P<language>\w*)[^\n]*\n(?P<body>.*?)^ *(?P=ticks) *$",
    re.MULTILINE | re.DOTALL,
)


class Example(NamedTuple):
    line: int
    code: str
    mark: str
    prints: str | None


def list_examples(page):
    text = page.read_text(encoding="utf-8")
    fences = list(FENCE.finditer(text))
    found = []
    for fence, after in zip(fences, [*fences[1:], None], strict=False):
        if fence["language"].lower() in ("python", "python3", "py"):
            adjoins = after and not text[fence.end() : after.start()].strip()
            shown = adjoins and after["language"] == "text"
            prints = textwrap.dedent(after["body"]) if shown else None
            line = text.count("\n", 0, fence.start("body")) + 1
            found.append(Example(line, textwrap.dedent(fence["body"]), fence["mark"] or "", prints))
    return found


def list_runnable_examples(page):
    return [example for example in list_examples(page) if not example.mark.startswith("not run")]


# What happens in the page's own process.


def run_page(page):
    sys.path[0] = str(Path.cwd())
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    with asyncio.Runner() as runner:
        for example in list_runnable_examples(page):
            where, printed = f"{page.name}, line {example.line}", io.StringIO()
            try:
                with redirect_stdout(printed):
                    run_example(page, example, vars(module), runner)
            except AssertionError:
                if example.mark != "fails":
                    raise
            except SystemExit as error:
                sys.exit(f"{where} exits with {error.code!r}, so the rest would not run.")
            else:
                assert example.mark != "fails", f"{where} is marked as failing, but passes."
            finally:
                print(printed.getvalue())
            if example.prints is not None:
                pattern = ".*".join(
                    map(re.escape, normalize_whitespace(example.prints).split("..."))
                )
                same = re.fullmatch(pattern, normalize_whitespace(printed.getvalue()), re.DOTALL)
                assert same, f"{where} prints output that differs from the documented output."


def run_example(page, example, namespace, runner):
    if saved := re.match(r"# (\w+\.py)\n", example.code):
        Path(saved[1]).write_text(example.code, encoding="utf-8")
    before = dict(namespace)
    source = "\n" * (example.line - 1) + example.code  # so that a traceback names the page's line
    code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    result = eval(code, namespace)
    if code.co_flags & inspect.CO_COROUTINE:
        runner.run(result)
    tests = [name for name in namespace if name.startswith(("test_", "Test"))]
    old = [name for name in tests if namespace[name] is before.get(name)]
    if any(name.startswith("test_") and callable(namespace[name]) for name in {*tests} - {*old}):
        run_tests(Path(f"test_line_{example.line}.py"), excluded_names=old)


def run_tests(file, excluded_names):
    lines = ["from __main__ import *", *(f"del {name}" for name in excluded_names)]
    file.write_text("\n".join(lines), encoding="utf-8")
    Path("pytest.ini").write_text("[pytest]\nanyio_mode = auto\n", encoding="utf-8")
    errors = []

    class Listener:
        def pytest_runtest_makereport(self, call):
            if call.excinfo:
                errors.append(call.excinfo.value)

    status = pytest.main([str(file), "-q", "-p", "no:cacheprovider"], plugins=[Listener()])
    if errors and all(isinstance(error, AssertionError) for error in errors):
        raise errors[0]
    if errors or status:
        raise RuntimeError(f"The tests in {file} raised errors or were skipped: {errors or status}")


def normalize_whitespace(text):
    return "\n".join(line.rstrip() for line in text.strip().splitlines())


# Links.


def read_prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    found = []
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", read_prose(page)):
        words = re.sub(r"\]\([^)]*\)|[^\w\- ]", "", heading.lower())
        found.append(words.replace(" ", "-"))
    repeats = [f"{name}-{n}" for name in found for n in range(1, found.count(name))]
    return {*found, *repeats, *re.findall(r'(?:id|name)="([^"]+)"', read_prose(page))}


def find_broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", read_prose(page))
    links = re.findall(r'(?m)(?:\]\(|(?:href|src|srcset)="|^\[[^]^]+\]: +)([^)"\s]+)', text)
    broken = []
    for link in links:
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        has_headings = target.suffix == ".md"
        if not target.exists() or (anchor and has_headings and anchor not in list_anchors(target)):
            broken.append(link)
    return broken


# The pages.


def run_page_in_subprocess(page, directory):
    """Run the examples of `page` in `directory`, and return their output if they fail."""
    command = [sys.executable, "-X", "utf8", __file__, str(page)]
    done = subprocess.run(
        command, cwd=directory, capture_output=True, encoding="utf-8", timeout=600
    )
    return done.stdout + done.stderr if done.returncode else None


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_runnable_examples(page)], ids=get_page_name
)
def test_page_examples_run_and_print_documented_output(page, tmp_path, require_dependency):
    for example in list_runnable_examples(page):
        for module in re.findall(r"(?m)^(?:from|import) (\w+)", example.code):
            if f"# {module}.py\n" not in page.read_text(encoding="utf-8"):
                require_dependency(module=module)
    if report := run_page_in_subprocess(page, tmp_path):
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_page_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_runnable_example_ratio_meets_minimum():
    total, run = (
        sum(len(choose(page)) for page in PAGES)
        for choose in (list_examples, list_runnable_examples)
    )
    assert run >= 0.9 * total > 0


# The checks above can fail.


def build_code_block(code, mark=""):
    return f"{mark and f'<!-- {mark} -->'}\n```python\n{code}\n```\n"


def test_runner_supports_every_page_convention(tmp_path):
    page = tmp_path / "page.md"
    parts = [
        build_code_block("# shop.py\nprice = 1"),
        build_code_block("import asyncio, shop\ntotal = await asyncio.sleep(0, shop.price)"),
        build_code_block("print('total', total, 'cent')") + "\n```text\ntotal ... cent\n```\n",
        build_code_block("def test_total():\n    assert total == 2", "fails"),
        build_code_block("async def test_file(tmp_path):\n    open('ran', 'w').close()"),
        build_code_block("this is no Python", "not run: a sketch"),
    ]
    page.write_text("".join(parts), encoding="utf-8")
    assert run_page_in_subprocess(page, tmp_path) is None
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("Words.\n" + build_code_block("1 / 0"), 'page.md", line 4'),
        (
            build_code_block("print(1)") + "```text\n2\n```\n",
            "prints output that differs from the documented output",
        ),
        (build_code_block("def test_sum():\n    assert 1 + 1 == 3"), "1 failed"),
        (build_code_block("pass", "fails"), "marked as failing, but passes"),
        (build_code_block("def test_typo():\n    misspelt", "fails"), "NameError"),
    ],
    ids=["raises", "other output", "failing test", "does not fail", "fails for another reason"],
)
def test_runner_detects_incorrect_example(tmp_path, text, complaint):
    page = tmp_path / "page.md"
    page.write_text(text, encoding="utf-8")
    assert complaint in run_page_in_subprocess(page, tmp_path)


def test_link_checker_detects_broken_link(tmp_path):
    page = tmp_path / "page.md"
    good = "[a](page.md#the-run-call) [b](#the-run-call) [c](https://example.com) `[d](code)`"
    bad = '[e](gone.md) [f](#gone) <img src="gone.png">\n[g]: gone/'
    page.write_text(
        f"# The `run()` call\n{good}\n{bad}\n{build_code_block('x[0](y)')}", encoding="utf-8"
    )
    assert find_broken_links(page) == ["gone.md", "#gone", "gone.png", "gone/"]


if __name__ == "__main__":
    this = sys.modules[__name__]  # kept alive, since the page becomes __main__
    run_page(Path(sys.argv[1]))
