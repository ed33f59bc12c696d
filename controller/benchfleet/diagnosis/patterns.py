"""Regular expressions over bytes that run in linear time, whoever wrote them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import re2


class Patterns:
    """Matches where any one of its expressions does. It is compiled when first used: most never are."""

    def __init__(self, expressions: Sequence[str], *, ignore_case: bool = True) -> None:
        self.expressions = tuple(expressions)
        self._options = re2.Options()
        self._options.case_sensitive = not ignore_case
        self._options.log_errors = False
        self._options.never_capture = True
        self._options.never_nl = True
        # Logs hold bytes that are not UTF-8, and `.` must pass over them.
        self._options.encoding = re2.Options.Encoding.LATIN1

    @cached_property
    def matches(self) -> Callable[[bytes], object]:
        """Gives something true for text that matches. It is RE2's own method, as it is called for many lines."""
        return cast("Callable[[bytes], object]", self._set.Match)

    def which(self, text: bytes) -> list[int]:
        """The positions of the expressions that match, in order."""
        return sorted(self._set.Match(text) or ())

    def find(self, text: bytes, start: int = 0, end: int | None = None) -> int:
        """Where the first match starts, or -1."""
        match = self._regex.search(text, start, end)
        return -1 if match is None else int(match.start())

    def cost(self) -> int:
        """The size of the compiled program, which bounds the work for each byte. Raises ValueError if it is bad."""
        try:
            return sum(re2.compile(expression.encode(), self._options).programsize for expression in self.expressions)
        except re2.error as error:
            reason = error.args[0]
            raise ValueError(reason.decode(errors="replace") if isinstance(reason, bytes) else reason) from None

    @cached_property
    def _set(self) -> Any:
        # A set says only whether there is a match, which is several times quicker than a search.
        compiled = re2.Set.SearchSet(self._options)
        for expression in self.expressions:
            compiled.Add(b"(?m)" + expression.encode())
        compiled.Compile()
        return compiled

    @cached_property
    def _regex(self) -> Any:
        # `\Q` quotes up to the pattern's end unless it is closed, and would swallow the bracket.
        closed = (text + r"\E" if text.rfind(r"\Q") > text.rfind(r"\E") else text for text in self.expressions)
        return re2.compile("|".join(f"(?m:{text})" for text in closed).encode(), self._options)
