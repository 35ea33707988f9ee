"""The kernel spec manager and contents manager that `retrylab start` configures in Jupyter."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync
from ipykernel.kernelspec import RESOURCES, get_kernel_dict
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpec, KernelSpecManager
from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager

from retrylab.course.progress import GRADES_METADATA_KEY, restore_progress
from retrylab.workspace.launch import FIRST_LESSON

__all__ = ["CourseContents", "CourseKernels"]

_PROGRESS_CELL = re.compile(r"(from \S+ import progress\s+)?progress\((grade=\w+)?\)\s*(#.*\s*)?")


class CourseKernels(KernelSpecManager):
    """A kernel spec manager that resolves `python3` to this interpreter with retrylab loaded.

    It overrides any user kernel spec with that name.
    """

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        if kernel_name != NATIVE_KERNEL_NAME:
            return super().get_kernel_spec(kernel_name)
        return KernelSpec(resource_dir=RESOURCES, **get_kernel_dict(["--ext=retrylab"]))


class CourseContents(AsyncLargeFileManager):
    """A contents manager that inserts current progress into the start page when it is read.

    It executes no code and writes no file.
    """

    async def get(self, path: str, *args: Any, **kwargs: Any) -> Any:
        model = await super().get(path, *args, **kwargs)  # type: ignore[no-untyped-call]
        if model["path"] == FIRST_LESSON and model["type"] == "notebook" and model["content"]:
            try:
                await run_sync(self._insert_progress_output, model["content"]["cells"])
            except Exception:  # The page must open even if exercises/ has invalid files.
                self.log.warning("Your progress could not be read.", exc_info=True)
        return model

    def _insert_progress_output(self, cells: list[dict[str, Any]]) -> None:
        for cell in cells:
            if cell["cell_type"] == "code" and _PROGRESS_CELL.fullmatch(cell["source"]):
                saved = cell["outputs"][-1].get("metadata", {}) if cell["outputs"] else {}
                table = restore_progress(
                    Path(self.root_dir, "exercises"), saved.get(GRADES_METADATA_KEY, {})
                )
                data, metadata = table._repr_mimebundle_()
                output = {"output_type": "display_data", "data": data, "metadata": metadata}
                cell["outputs"] = [output]
