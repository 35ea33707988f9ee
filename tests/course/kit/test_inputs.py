import json

import httpx

from retrylab.course.kit import inputs


def test_generated_inputs_are_deterministic_and_pairs_are_ambiguous():
    assert (
        inputs.generate_strings(30)
        == inputs.generate_strings(30)
        != inputs.generate_strings(30, seed=1)
    )
    assert len(set(inputs.generate_strings(30))) == 30
    values = inputs.generate_json_values(30)
    assert values == inputs.generate_json_values(30) == json.loads(json.dumps(values))
    for separator, (first, second) in zip(
        inputs.SEPARATORS, inputs.make_ambiguous_pairs(), strict=True
    ):
        assert first != second and separator.join(first) == separator.join(second)


def test_list_error_classes_excludes_subclasses_from_other_packages():
    class CustomReadError(httpx.ReadError):
        pass

    error_classes = inputs.list_error_classes(httpx.TransportError)
    assert {httpx.RemoteProtocolError, httpx.PoolTimeout} < set(error_classes)
    assert CustomReadError not in error_classes
