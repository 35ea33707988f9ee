"""The files and directories that tools generate, which retrylab neither reads nor copies."""

__all__ = ["IGNORED_NAMES"]

IGNORED_NAMES = frozenset(
    {
        ".DS_Store",
        ".ipynb_checkpoints",
        "__MACOSX",
        "__pycache__",
        "desktop.ini",
        "node_modules",
        "site-packages",
        "Thumbs.db",
    }
)
