import json
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from jsonschema import Draft202012Validator

from benchfleet.jobfile import keys, load_job
from benchfleet.jobfile.schema import schemas
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import AttemptRecord, Diagnosis, JobRecord, Metric, NodeShare
from benchfleet_proto.spec import Check, JobSpec, MetricPattern, Resources, RuleSpec, Step

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/job-files.md").read_text("utf-8")
SAMPLE = (Path(__file__).parent / "samples/sweep.json").read_text("utf-8")
JOB_FILE = Draft202012Validator(schemas()["job-file.schema.json"])
TABLES = {
    JobSpec: keys.JOB,
    Step: keys.STEP,
    Resources: keys.RESOURCES,
    Check: keys.CHECK,
    MetricPattern: keys.METRIC,
    RuleSpec: keys.RULE,
}


@pytest.mark.parametrize("name", schemas())
def test_the_published_schemas_are_current(name):
    published = json.loads((ROOT / "schemas" / name).read_text())
    Draft202012Validator.check_schema(published)
    assert published == json.loads(json.dumps(schemas()[name])), "run: python -m benchfleet.jobfile.schema schemas"


@pytest.mark.parametrize("struct", TABLES)
def test_every_key_is_a_field_of_the_spec_and_is_in_the_manual(struct):
    written = TABLES[struct].keys.keys() - {"$schema"}
    assert written - set(struct.__struct_fields__) == ({"command"} if struct is JobSpec else set())
    assert [key for key in written if f"`{key}`" not in MANUAL] == []


@pytest.mark.parametrize("example", re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: text[:20])
def test_the_manual_s_examples_pass_the_reader_and_the_schema(load, example):
    assert load(example, glob=lambda pattern, node: ["/models/a.gguf"]).steps
    JOB_FILE.validate(tomllib.loads(example))


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(item, (*path, key))


@pytest.mark.parametrize("wrong", [None, -1, 0.5, "", "text", True, [], [[1]], {}, {"x": {"y": 1}}], ids=repr)
def test_any_value_in_any_place_gives_a_storable_spec_or_an_error(wrong):
    refused = 0
    for *parents, last in places(json.loads(SAMPLE)):
        document = table = json.loads(SAMPLE)
        for key in parents:
            table = table[key]
        table[last] = wrong
        try:
            spec = load_job(document)
        except InputError:
            refused += 1
        else:
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=JobSpec) == spec
    assert refused


@pytest.mark.parametrize(
    ("extra", "valid"),
    [
        (json.loads(SAMPLE) | {"command": None}, True),
        ({"$schema": "job-file.schema.json", "cooldown": 0, "secrets": "A"}, True),
        ({"resources": {"gpus": "${n}", "link": "xgmi", "vram": 2**30}, "matrix": {"n": 2}}, True),
        ({"rules": [{"id": "a", "pattern": "b", "category": "crash"}], "actions": {"crash": "fail"}}, True),
        ({"command": None}, False),
        ({"command": []}, False),
        ({"steps": [{"command": "y"}]}, False),
        ({"timout": 1}, False),
        ({"timeout": 0}, False),
        ({"timeout": "soon"}, False),
        ({"name": "a b"}, False),
        ({"max_attempts": 101}, False),
        ({"env": {"A": []}}, False),
        ({"resources": {"vram": 40}}, False),
        ({"resources": {"gpus": {"max": 2}}}, False),
        ({"resources": {"each": "rack"}}, False),
        ({"matrix": {"a": []}}, False),
        ({"matrix": {"a": [{"box": 1}]}}, False),
        ({"metrics": {"a": {"unit": "s"}}}, False),
        ({"actions": {"nope": "fail"}}, False),
    ],
)
def test_the_schema_and_the_reader_agree(extra, valid):
    document = {key: value for key, value in ({"command": "x"} | extra).items() if value is not None}
    assert JOB_FILE.is_valid(document) == valid
    if valid:
        load_job(document)
    else:
        with pytest.raises(InputError):
            load_job(document)


def test_the_record_schema_takes_a_record_and_its_later_fields():
    attempt = AttemptRecord(
        number=1,
        token="t",
        nodes=[NodeShare(node="a", gpus=(0, 1))],
        started_at="2026-01-05T10:00:00.000Z",
        diagnosis=Diagnosis(category="gpu_hang", action="retry"),
    )
    metrics = [Metric(name="m", value=None)]
    record = JobRecord(id=1, submission=1, name="n", owner="o", state="failed", attempts=[attempt], metrics=metrics)
    published = json.loads(msgspec.json.encode(record))
    validator = Draft202012Validator(schemas()["job-record.schema.json"])
    validator.validate(published | {"added_later": 1})
    assert not validator.is_valid(published | {"state": "done"})


def test_every_field_of_the_record_has_a_description():
    """To mend a failure, write a docstring under the field."""
    structs = schemas()["job-record.schema.json"]["$defs"]
    fields = {f"{name}.{field}": one for name, struct in structs.items() for field, one in struct["properties"].items()}
    assert "GpuTelemetry.energy" in fields
    assert [name for name, field in fields.items() if not field.get("description")] == []
