import pytest

from retrylab.grading.gradebook.matching import assign_to_roster
from retrylab.grading.submissions.class_directory import AmbiguousInputError, SubmissionIdentifier
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.roster import Roster

CANVAS = (
    "Student,ID,SIS Login ID,Section,HW (9)\n,,,,Manual Posting\n    Points Possible,,,,4\n"
    '"Smith, Jo",11,js1,A,\n"Smith, Jo",12,js2,A,\n"Núñez, Zoë",13,zoe,A,\n'
)
WORKSHEET = (
    'Identifier,"Full name",Group,Grade,"Maximum grade"\n'
    '"Participant 7","Jo Smith",Red,,10\n"Participant 8","Jo Smith",Red,,10\n'
)
PLAIN = "id,name,email\n007,Ann,ann@x.edu\n4,Ann Lee,al@x.edu\ns1003,Zoë Núñez,zoe@x.edu\n"
GRADE_CENTER = "Last Name,Username,Seat_map |1\nA,lab_jo,\nB,jo,\n"
CLASSROOM = '"identifier","github_username","github_id","name"\n"s1","ann","5",""\n"s2","","",""\n'


@pytest.fixture
def roster(tmp_path):
    def roster(text, encoding="utf-8", header_line=None):
        (tmp_path / "roster.csv").write_bytes(text.encode(encoding))
        return Roster(tmp_path / "roster.csv", header_line=header_line)

    return roster


@pytest.fixture
def find_owners(roster, tmp_path):
    def find_owners(text, *names):
        export = SubmissionIdentifier(titles=["seats"])
        rows = [
            work.row for work in export.list_path_submissions([tmp_path / name for name in names])
        ]
        parsed_roster = roster(text)
        found = assign_to_roster(rows, parsed_roster, export)
        return [
            row.name for own in found for row in own if parsed_roster.list_people_by_label(row.name)
        ]

    return find_owners


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        (CANVAS, "smithjo_12_9001_a.ipynb", ["Smith, Jo (12)"]),
        (CANVAS, "nunezzoe_99_9001_a.ipynb", []),
        (CANVAS, "Zoe Nunez.ipynb", ["Núñez, Zoë (13)"]),
        (WORKSHEET, "Jo Smith_8_assignsubmission_file_a.py", ["Jo Smith (8)"]),
        (WORKSHEET, "Red_8_assignsubmission_file_a.py", ["Jo Smith (7)", "Jo Smith (8)"]),
        (GRADE_CENTER, "Seat_map_lab_jo_attempt_2026-01-02-10-00-00_a.py", ["A (lab_jo)"]),
        (GRADE_CENTER, "Seat_map_jo_attempt_2026-01-02-10-00-00_a.py", ["B (jo)"]),
        (PLAIN, "núñezzoë_4_9001_a.ipynb", ["s1003"]),
        (PLAIN, "smithjo_4_9001_a.ipynb", []),
        (PLAIN, "Somebody Else_4_assignsubmission_file_a.py", []),
        (PLAIN, "4-5 - Zoë Núñez - Jan 2, 2026 900 AM - a.py", ["s1003"]),
        (PLAIN, "HW 1_al_attempt_2026-01-02-10-00-00_a.py", ["4"]),
        (PLAIN, "HW 1_j_al_attempt_2026-01-02-10-00-00_a.py", []),
        (PLAIN, "lab_4_2026_zoe.ipynb", ["s1003"]),
        (PLAIN, "lab_4_2026_eve.ipynb", []),
        (PLAIN, "seats_lee_ann.ipynb", ["4"]),
        (PLAIN, "anything_S1003.ipynb", ["s1003"]),
        (PLAIN, "7.ipynb", ["007"]),
        (CLASSROOM, "hw1-ann.zip", ["s1"]),
        (CLASSROOM, "hw1-ann-lee.zip", []),
        ("Lovelace, Ada\nHopper, Grace\n", "ada_lovelace.py", ["Lovelace, Ada"]),
        ("Lovelace, Ada\nHopper, Grace\n", "ada.py", []),
        ("Ada Lovelace <al@x.edu>\n", "al.py", ["al@x.edu"]),
        ("a_smith\nasmith\n", "asmith.py", ["asmith"]),
        ("Ada\nGrace\n", "hw1_ada.py", ["Ada"]),
    ],
)
def test_find_owners_returns_correct_student_or_empty_list(find_owners, text, name, expected):
    assert find_owners(text, name) == expected


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["jo_smith.py"], "matches several people"), (["zoe.py", "hw_zoe.py"], "both match")],
)
def test_find_owners_raises_on_ambiguous_match(find_owners, names, cause):
    with pytest.raises(AmbiguousInputError, match=cause):
        find_owners(CANVAS, *names)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN.replace("\n", "\r\n"), "utf-8-sig"),
        (PLAIN.replace("\n", "\r"), "utf-8"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + PLAIN.replace(",", ";") + ";;\n\n", "utf-8"),
        ("Class list, autumn\n\n" + PLAIN.replace(",", " , "), "utf-8"),
        (PLAIN.replace("id,name,email", "Student No.,Full Name,E-Mail"), "utf-8"),
        (PLAIN.partition("\n")[2], "utf-8"),
    ],
)
def test_roster_accepts_common_encodings_and_delimiters(roster, text, encoding):
    people = [person.student for person in roster(text, encoding).people]
    assert [(p.label, p.name) for p in people] == [
        ("007", "Ann"),
        ("4", "Ann Lee"),
        ("s1003", "Zoë Núñez"),
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (PLAIN, "cp1252", "line 4, is not in UTF-8"),
        ("PK\3\4", "utf-8", "is a workbook"),
        ("ada, bob, eve\n", "utf-8", "has only one line"),
        ("id,name\n", "utf-8", "must list at least one student"),
        ("id,name\n1,Lee, Ann\n", "utf-8", "line 2, has more cells"),
        ("Jo Smith\nJo Smith\n", "utf-8", "on lines 1 and 2"),
    ],
)
def test_ambiguous_roster_is_rejected_with_cause(roster, text, encoding, cause):
    with pytest.raises(UnreadableFileError, match=cause):
        roster(text, encoding)


@pytest.mark.parametrize(
    "text",
    [
        "# Students\nada\ngrace\n",
        "# Students\nusername\nada\ngrace\n",
        "# username,email\nada,a@x.edu\ngrace,g@x.edu\n",
    ],
)
def test_roster_retains_all_students_when_comment_resembles_header(roster, text):
    assert [person.student.label for person in roster(text).people] == ["ada", "grace"]


def test_roster_with_only_comment_is_rejected(roster):
    with pytest.raises(UnreadableFileError, match="must list at least one student"):
        roster("# Students\n")


@pytest.mark.parametrize("index", [0, 2, 4])
@pytest.mark.parametrize(
    ("others", "student"),
    [
        (["babbage", "hopper", "lovelace", "turing"], "sid"),
        (["cb12", "gh34", "al56", "at78"], "Sid"),
        (["Babbage, Charles", "Hopper, Grace", "Lovelace, Ada", "Turing, Alan"], "Meier, Sid"),
        (["Babbage, Charles", "Hopper, Grace", "Lovelace, Ada", "Turing, Alan"], "Last, Ann"),
        (["Charles,cb", "Grace,gh", "Ada,al", "Alan,at"], "Sid,sid"),
    ],
)
def test_student_named_like_heading_is_not_treated_as_header(roster, others, student, index):
    lines = [*others[:index], student, *others[index:]]
    assert len(roster("\n".join(lines)).people) == 5


def test_roster_detects_sid_header_above_numeric_ids(roster):
    assert [person.student.label for person in roster("SID\n1001\n1002").people] == ["1001", "1002"]


@pytest.mark.parametrize(
    ("text", "line", "student_count"),
    [
        ("ada\ngrace\nuser\nalan\n", 3, 4),
        ("Class list\nusername\nada\ngrace\n", 2, 4),
        ("Nom,Courriel\nAda,a@x.edu\nGrace,g@x.edu\n", 1, 3),
        ("Ada,a@x.edu\nname,email\nGrace,g@x.edu\n", 2, 3),
    ],
)
def test_header_line_resolves_ambiguous_header(roster, text, line, student_count):
    with pytest.raises(UnreadableFileError, match=f"--header-line {line} "):
        roster(text)
    assert len(roster(text, header_line=0).people) == student_count
    assert len(roster(text, header_line=line).people) == student_count - line


def test_blackboard_group_submission_matches_every_member(find_owners):
    text = "Last Name,Username,Group,HW |1\nA,al,Red,\nB,bo,Red,\nC,cy,Blue,\n"
    assert find_owners(text, "HW_Red_attempt_2026-01-02-10-00-00_a.py") == ["A (al)", "B (bo)"]
