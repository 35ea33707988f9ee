"""Run notebooks in JupyterLab, interact with their widgets, and save screenshots for review."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from lab_driver import Lab, open_lab

ROOT = Path(__file__).resolve().parent.parent


def save_page_screenshots(lab: Lab, stem: Path) -> None:
    scroller = lab.page.locator(".jp-Notebook .jp-WindowedPanel-outer").first
    total, visible = scroller.evaluate("e => [e.scrollHeight, e.clientHeight]")
    overlap = 40
    for number, top in enumerate(range(0, total - overlap, visible - overlap), start=1):
        scroller.evaluate("(e, top) => e.scrollTop = top", top)
        lab.page.wait_for_timeout(300)
        scroller.screenshot(path=f"{stem}-{number:02}.png")
        print(f"  {stem}-{number:02}.png")


def capture_notebook(lab: Lab, notebook: str, stem: Path) -> bool:
    """Screenshot `notebook`. Return whether it ran without errors and every widget responded."""
    print(notebook)
    lab.open_notebook(notebook)
    lab.run_all_cells()
    save_page_screenshots(lab, stem)
    all_responded = True
    for number, widget in enumerate(lab.wait_for_widgets(), start=1):
        changed, actions = lab.exercise_widget(widget)
        all_responded &= changed
        widget.screenshot(path=f"{stem}-widget{number}.png")
        verdict = "the output changed" if changed else "THE OUTPUT DID NOT CHANGE"
        print(f"  {stem}-widget{number}.png: {', '.join(actions) or 'no controls'}; {verdict}")
    errors = lab.get_errors()
    for error in errors:
        print(f"  ERROR OUTPUT:\n{error}")
    lab.close_notebook()
    return all_responded and not errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--dark", action="store_true", help="use Lab's dark theme")
    parser.add_argument("--width", type=int, default=1280, help="window width in pixels")
    parser.add_argument("--out", type=Path, default=ROOT / "screenshots")
    arguments = parser.parse_args()
    if missing := [str(path) for path in arguments.notebooks if not path.is_file()]:
        parser.error(f"no such notebook: {', '.join(missing)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        course = Path(temporary_directory)
        for directory in ("notebooks", "exercises", "solutions"):
            shutil.copytree(
                ROOT / directory, course / directory, ignore=shutil.ignore_patterns("node_modules")
            )
        results = []
        with open_lab(course, dark=arguments.dark, width=arguments.width) as lab:
            for path in map(Path.resolve, arguments.notebooks):
                relative_path = (
                    path.relative_to(ROOT) if path.is_relative_to(ROOT) else Path(path.name)
                )
                (course / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, course / relative_path)
                name = "-".join(relative_path.with_suffix("").parts)
                if arguments.dark:
                    name += "-dark"
                for old in arguments.out.glob(f"{name}-[0-9w]*.png"):
                    old.unlink()
                results.append(
                    capture_notebook(lab, relative_path.as_posix(), arguments.out / name)
                )
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
