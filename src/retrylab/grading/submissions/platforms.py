"""Each learning platform's filename pattern and gradebook layout.

docs/instructors.md cites the sources.
"""

from __future__ import annotations

import csv
from dataclasses import dataclass
from typing import Literal

__all__ = ["PLATFORMS", "Platform"]


@dataclass(frozen=True)
class Platform:
    """One platform's formats. Each pattern is a regular expression for a whole name or heading."""

    name: str
    filename_pattern: str = "(?!)"
    """Matches an entry of its download. The groups `when` and `upload` order a student's attempts.
    """
    label_template: str = ""
    """Formats the student's row label from the groups of `filename_pattern`."""
    has_private_ids: bool = False
    """Whether its IDs appear on no other roster, so that an equal number there is a coincidence."""
    required_headings: tuple[str, ...] = ("(?!)",)
    """Its gradebook has a heading that matches each of these."""
    id_column: str = ""
    """The gradebook's column for the group `id` of `filename_pattern`."""
    own_columns: str = ""
    """The columns of its gradebook that describe a student, and hold no grades."""
    import_columns: str = ""
    """The subset of `own_columns` that its import needs, or shows in its preview."""
    grade_heading: str = ""
    """Matches the heading of a column of grades."""
    new_heading_template: str = "{title}"
    """Formats the heading of a new column of grades."""
    feedback_column: str = "comment"
    """The column for the instructor's comment."""
    escapes_with_backslash: bool = False
    last_column: str = ""
    """A column that must end each row."""
    quoting: Literal[0, 1] = csv.QUOTE_MINIMAL


_CANVAS_COLUMNS = "Student|LastName|FirstName|ID|SIS .*|Integration ID|Root Account|Section"

PLATFORMS = (
    Platform(
        "Moodle",
        r"(?P<name>.+?)(?:_(?P<id>\d+))?_assignsubmission_[a-z]*_?(?P<original>.*)",
        "{name}_{id}",
        has_private_ids=True,
        required_headings=("Identifier", "Grade", r"Last modified \(grade\)|Maximum [Gg]rade"),
        id_column="Identifier",
        own_columns="Identifier|Full name|Email address|Status|Group|Scale|Maximum [Gg]rade"
        "|Grade can be changed|Last modified .*|Feedback comments",
        import_columns="Identifier|Full name",
        grade_heading="(?P<title>Grade)",
        feedback_column="Feedback comments",
        escapes_with_backslash=True,
    ),
    Platform(
        "Moodle's gradebook",
        required_headings=(
            "First name",
            "Institution|Course total.*|Last downloaded from this course",
        ),
        own_columns="(First|Last) name|Surname|ID number|Username|Email address|Institution"
        "|Last down.*",
        # With "Last downloaded from this course", Moodle rejects a file that changes a newer grade.
        import_columns="(First|Last) name|Surname|ID number|Username|Email address",
        escapes_with_backslash=True,
        grade_heading=r"Assignment: (?P<title>.+?)(?<! \(Letter\))(?<!Percentage\))( \(Real\))?",
    ),
    Platform(
        "Blackboard",
        r"(?P<prefix>.+_.+?)_attempt_(?P<when>\d{4}(?:-\d\d){5})(?:_(?P<original>.+)|\.txt|)",
        "{id}",
        required_headings=(
            "Last Name",
            "Username",
            r"Last Access|Availability|.*(Total Pts.*|\|\d+)",
        ),
        id_column="Username",
        own_columns="(First|Last) Name|Username|Student ID|Last Access|Availability",
        import_columns="(First|Last) Name|Username|Student ID",
        # The points are the cell's maximum only if the column shows a score, or they are 100.
        grade_heading=r"(?P<title>.+?) ?(\[Total Pts: ((?P<points>[\d.,]+(?=( Score)?\])"
        r"|100(?= Percentage))|[\d.,]+)( [^]]+)?\] ?|(?<![] ]) ?)\|\d+",
        quoting=csv.QUOTE_ALL,
    ),
    Platform(
        "Brightspace",
        r"(?P<id>\d+)-\d+ - (?P<name>.+?) - (?P<when>(?:(?! - ).)*\d{4}.*?)"
        r"(?: - (?P<original>.+))?",
        "{id} - {name}",
        has_private_ids=True,
        required_headings=("OrgDefinedId|Username", "End-of-Line Indicator"),
        own_columns="OrgDefinedId|Username|(First|Last) Name|Email",
        import_columns="OrgDefinedId|Username",
        grade_heading=r"(?P<title>.+) Points Grade( <Numeric MaxPoints:(?P<points>[\d.,]+).*>)?",
        new_heading_template="{title} Points Grade",
        last_column="End-of-Line Indicator",
    ),
    Platform(
        "Canvas",
        r"(?:(?P<name>(?!(?:LATE_)?anon_)\w.*?)_(?=\d|LATE_\d|late_\d))?(?:(?P<late>LATE|late)_)?"
        r"(?P<id>(?(name)\d+|anon_[^\W_]+))_(?:(?P<upload>\d{3,})_|(?=(?:text|link)\.html$))"
        r"(?P<original>.+)",
        "{name}_{id}",
        required_headings=("Student|LastName", "ID", "Section"),
        id_column="ID",
        own_columns=_CANVAS_COLUMNS,
        import_columns=_CANVAS_COLUMNS,
        grade_heading=r"(?P<title>.+) \(\d+\)",
    ),
)
