"""Exports the situations, tools and scenario that the capstone's notebooks import."""

from retrylab.course.lesson17.office import SITUATIONS, TOOLS, office

__all__ = ["SITUATIONS", "TOOLS", "office"]
