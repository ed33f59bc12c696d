"""`::workload DIGEST benchmark=NAME`, by which `benchfleet endpoint` says what it asked of the server."""

import re

from benchfleet.metrics.parser import Parser

_LINE = re.compile(r"::workload (\w+) benchmark=([\w-]+)")


class WorkloadLine(Parser):
    tool = "workload"
    triggers = ("::workload ",)
    line_words = ("::workload",)

    def read(self, line: str) -> None:
        if said := _LINE.fullmatch(line):
            self.describe(said[2], said[1])


PARSER = WorkloadLine
