"""Writes the published JSON Schemas: python -m benchfleet.jobfile.schema FOLDER"""

import argparse
import ast
import inspect
import itertools
import json
from pathlib import Path

import msgspec

from benchfleet.jobfile.keys import JOB
from benchfleet.jobfile.kinds import Schema
from benchfleet.jobfile.matrix import matrix_schema
from benchfleet_proto import record, spec, telemetry

DIALECT = "https://json-schema.org/draft/2020-12/schema"


def schemas() -> dict[str, Schema]:
    """Each schema, by the name of its file."""
    job = JOB.schema()
    job["properties"]["matrix"] = matrix_schema()
    job["oneOf"] = [{"required": ["command"]}, {"required": ["steps"]}]
    return {
        "job-file.schema.json": {"$schema": DIALECT, "title": "benchfleet job file", **job},
        "job-record.schema.json": {
            "$schema": DIALECT,
            "title": "benchfleet job record",
            **_record_schema(),
        },
    }


def _record_schema() -> Schema:
    """The record's schema, in which each field's description is the docstring that follows it in the source."""
    schema = msgspec.json.schema(record.JobRecord, schema_hook=_any_value)
    definitions = schema["$defs"]
    statements = (one for module in (record, spec, telemetry) for one in ast.parse(inspect.getsource(module)).body)
    for struct in statements:
        if isinstance(struct, ast.ClassDef) and struct.name in definitions:
            for pair in itertools.pairwise(struct.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                        definitions[struct.name]["properties"][field]["description"] = " ".join(text.split())
    keys = {key: {"description": f"{text[0].upper()}{text[1:]}."} for key, text in telemetry.ENVIRONMENT_KEYS.items()}
    definitions["JobRecord"]["properties"]["environment"] |= {
        "properties": {key: one for key, one in keys.items() if not key.endswith(".NAME")},
        "patternProperties": {
            f"^{key.partition('.')[0]}[.]": one for key, one in keys.items() if key.endswith(".NAME")
        },
    }
    return schema


def _any_value(kind: type) -> Schema:
    if kind is not object:
        raise NotImplementedError(kind)
    return {"description": "Any JSON value."}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the JSON Schemas of job files and job records.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, schema in schemas().items():
        (folder / name).write_text(json.dumps(schema, indent=2) + "\n")


if __name__ == "__main__":
    main()
