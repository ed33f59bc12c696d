"""Reads job files, and checks the specs that they become."""

from benchfleet.jobfile.load import JobSource, job_folder, load_job
from benchfleet.jobfile.validate import validate_spec

__all__ = ["JobSource", "job_folder", "load_job", "validate_spec"]
