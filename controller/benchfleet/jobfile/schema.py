"""Writes the published JSON Schemas: python -m benchfleet.jobfile.schema FOLDER"""

import argparse
import json
from pathlib import Path

import msgspec

from benchfleet.jobfile.keys import JOB
from benchfleet.jobfile.kinds import Schema
from benchfleet.jobfile.matrix import matrix_schema
from benchfleet_proto.record import JobRecord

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
            **msgspec.json.schema(JobRecord, schema_hook=_any_value),
        },
    }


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
