"""Names the root cause of a failure from its log, live or saved. No I/O but the reading of rule files."""

from benchfleet.diagnosis.book import RuleBook
from benchfleet.diagnosis.scanner import Scanner

__all__ = ["RuleBook", "Scanner"]
