import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest
from jsonschema import Draft202012Validator

from retrylab.tools.formats import FORMAT_CHECKER
from retrylab.tools.validation import SCHEMA_VALIDATOR, ValueValidator

VALUES = [None, True, False, 0, 1, 1.0, -1, "", "(", "array", "string", [], [1], [True], ["a", "a"]]
VALUES += [{}, [{}], {"a": 1}, {"a": 1.0}, {"a": True}, {"a": ["b"]}, {"type": 1}, [{"type": 1}]]
VALUES += [{"a": {"type": 1}}, {"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, [["a", 1]]]


def test_unique_items_agrees_with_jsonschema():
    schema = {"uniqueItems": True}
    for pair in product(VALUES, repeat=2):
        expected = Draft202012Validator(schema).is_valid(list(pair))
        assert ValueValidator(schema).is_valid(list(pair)) == expected, pair
    assert ValueValidator(schema).is_valid("aa")
    assert ValueValidator({"uniqueItems": False}).is_valid([1, 1])


def test_flattened_metaschema_agrees_with_original():
    original = Draft202012Validator(Draft202012Validator.META_SCHEMA, format_checker=FORMAT_CHECKER)
    keywords = {*Draft202012Validator.VALIDATORS, *SCHEMA_VALIDATOR.schema["properties"]}
    for keyword, value in product(sorted(keywords), VALUES):
        schema = {"items": {keyword: value}}
        assert SCHEMA_VALIDATOR.is_valid(schema) == original.is_valid(schema), schema


IMPORT_SCRIPT = """
import sys
import retrylab.tools.openapi
from jsonschema import FormatChecker

print(sorted({"rfc3987_syntax", "redis", "starlette"} & sys.modules.keys()))
print([FormatChecker().conforms(text, "iri") for text in ("http://shop/é", "not an IRI")])
"""


@pytest.mark.skipif(not find_spec("rfc3987_syntax"), reason="requires rfc3987-syntax")
def test_import_defers_iri_parser_and_iris_are_still_validated():
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[]", "[True, False]"]
