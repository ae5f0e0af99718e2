"""The header check beside the safetensors package: never laxer, and stricter only on purpose."""

import json
import math
from random import Random

import headers
import pytest
import safetensors
from program import convert, run

CASES = 300


def reference_reading(content):
    """None if the package refuses the file."""
    try:
        return dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        return None


def errors_in(content, folder):
    path = folder / "case.safetensors"
    path.write_bytes(content)
    report = run("validate", path, statuses=(0, 1))
    errors = {finding["code"] for finding in report["findings"] if finding["severity"] == "error"}
    assert report["ok"] == (not errors)
    return errors


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


def stricter_rules_broken(content):
    """The codes that a file may earn though the package accepts it, found independently."""
    codes = set()

    def note_duplicates(pairs):
        if len(dict(pairs)) < len(pairs):
            codes.add("duplicate-key")
        return dict(pairs)

    text = content[8 : 8 + int.from_bytes(content[:8], "little")]
    header = json.loads(text, object_pairs_hook=note_duplicates)
    if depth_of(header) > 128:
        codes.add("limit-exceeded")
    try:
        json.dumps(header, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        # Half a surrogate pair or a number past F64, in a field that the package skips.
        codes.add("invalid-json")

    header.pop("__metadata__", None)
    for entry in header.values():
        # The package also takes an entry as a list, and a dtype as {"F32": null}.
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):
            codes.add("bad-entry")
        elif len(entry["shape"]) > 64:
            codes.add("limit-exceeded")
        elif math.prod(filter(None, entry["shape"])) * headers.BITS[entry["dtype"]] >= 2**64:
            codes.add("size-overflow")
    return codes


def is_right_verdict(errors, content):
    if reference_reading(content) is None:
        return bool(errors)
    allowed = stricter_rules_broken(content)
    if "duplicate-key" in allowed:
        # The package sees only the last of two entries; we also see them overlap.
        return errors - {"overlap"} == {"duplicate-key"}
    return errors <= allowed


def test_both_accept_sound_files(tmp_path):
    random = Random(0)
    for _ in range(CASES):
        content = headers.sound_file(random)
        assert reference_reading(content) is not None, content
        assert not errors_in(content, tmp_path), content


def test_the_package_reads_the_same_tensors_from_our_copy(tmp_path):
    random = Random(1)
    never_decoded = [name for name in headers.BITS if not name.startswith(("F8_E4", "F8_E5"))]
    for case in range(CASES):
        content = headers.sound_file(random, never_decoded)
        source = tmp_path / "case.safetensors"
        source.write_bytes(content)
        copy = convert(source, tmp_path / f"copy-{case}.safetensors")
        assert reference_reading(copy.read_bytes()) == reference_reading(content), content


@pytest.mark.parametrize("mutate", headers.MUTATIONS)
def test_verdicts_agree_on_damaged_files(tmp_path, mutate):
    random = Random(mutate.__name__)
    disagreements, refusals = [], 0
    for _ in range(CASES):
        content = mutate(random, *headers.sound_parts(random))
        errors = errors_in(content, tmp_path)
        refusals += bool(errors)
        if not is_right_verdict(errors, content):
            disagreements.append(f"{sorted(errors) or 'accepted'}: {content}")
    assert not disagreements, "\n".join(disagreements[:5])
    assert refusals > CASES / 4, "the mutation hardly damages anything"
