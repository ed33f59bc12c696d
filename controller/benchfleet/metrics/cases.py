"""The base for tools that time named cases, and print them as text, as JSON, or both."""

from collections.abc import Mapping
from typing import NamedTuple

from benchfleet.metrics.json_stream import JsonParser
from benchfleet.metrics.reading import clip

MAX_TEXT_FIGURES = 10_000


class Figure(NamedTuple):
    name: str
    value: float | None
    unit: str
    stdev: float | None = None
    labels: Mapping[str, str] | None = None
    detail: bool = False


class CaseParser(JsonParser):
    """The text is rounded, so its figures wait until the end, and count only for cases that no JSON held."""

    def start(self) -> None:
        super().start()
        self._text_figures: list[tuple[str, Figure]] = []
        self._json_cases: set[str] = set()

    def from_text(self, case: str, figure: Figure) -> None:
        if len(self._text_figures) < MAX_TEXT_FIGURES:
            self._text_figures.append((clip(case), figure._replace(name=clip(figure.name))))
        else:
            self.warn(f"only the first {MAX_TEXT_FIGURES} figures were read")

    def from_json(self, case: str, figure: Figure) -> None:
        if len(self._json_cases) < MAX_TEXT_FIGURES:
            self._json_cases.add(clip(case))
        self._report(figure)

    @property
    def found_any(self) -> bool:
        return bool(self._text_figures or self._json_cases)

    def finish(self) -> None:
        for case, figure in self._text_figures:
            if case not in self._json_cases:
                self._report(figure)

    def _report(self, figure: Figure) -> None:
        self.add(figure.name, figure.value, figure.unit, stdev=figure.stdev, labels=figure.labels, detail=figure.detail)
