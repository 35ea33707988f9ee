"""Regenerate docs/viewer.png: a screenshot of the README's example in the JupyterLab viewer."""

import re
import tempfile
from pathlib import Path

from lab_driver import open_lab, write_notebook

ROOT = Path(__file__).resolve().parent.parent
VIEWER = "retrylab.views.fault_picker(checkout, plan=str(result.counterexample.plan))"

if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    with tempfile.TemporaryDirectory() as directory:
        write_notebook(Path(directory, "readme.ipynb"), example, VIEWER)
        with open_lab(Path(directory), width=1240, scale=2) as lab:
            lab.open_notebook("readme.ipynb")
            lab.run_all_cells()
            viewer = lab.wait_for_widgets()[0].locator(".rl-viewer")
            viewer.locator(".rl-main").evaluate("main => main.style.minHeight = '650px'")
            viewer.locator(".rl-row").last.click(position={"x": 150, "y": 10})
            viewer.locator(".rl-item", has_text="crash").hover()
            viewer.screenshot(path=ROOT / "docs" / "viewer.png")
