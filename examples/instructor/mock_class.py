"""Generate a mock Canvas class: write submissions.zip and one late notebook."""

import zipfile
from pathlib import Path

correct = Path(__file__).with_name("unsubscribe_solution.ipynb").read_text(encoding="utf-8")
only_204 = correct.replace("(204, 404)", "(204,)")
never_raises = correct.replace("response.raise_for_status()", "return")

with zipfile.ZipFile("submissions.zip", "w") as export:
    export.writestr("lovelaceada_1101_9001_unsubscribe.ipynb", correct)
    export.writestr("hoppergrace_1102_9002_unsubscribe.ipynb", only_204)
    export.writestr("babbagecharles_LATE_1103_9003_unsubscribe-1.ipynb", never_raises)
    export.writestr("turingalan_1104_9004_unsubscribe.pdf", "%PDF")
Path("turingalan_LATE_1104_9005_unsubscribe.ipynb").write_text(correct, encoding="utf-8")
