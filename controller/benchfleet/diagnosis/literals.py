"""Finds the fixed words that a built-in pattern cannot match without.

Hyperscan needs many seconds to compile the whole rule book as expressions, and a few milliseconds to compile these
words. So it only picks out the lines that may match, and RE2 decides.
"""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<open>  \( (?:\?[-i]*:)? )
      | (?P<close> \) )
      | (?P<bar>   \| )
      | (?P<optional> [?*] | \{0[,\d]*\} )
      | (?P<repeat>   \+ | \{[,\d]+\} )
      | (?P<wild>  \[ (?:\\.|[^]\\])+ \] | \\x[0-9a-f]{2} | \\\w | [.^$] )
      | (?P<text>  (?: \\\W | [^][(){}|?*+.^$\\] )+ )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(.)")


def required_words(pattern: str) -> list[str]:
    """Words of which every match holds at least one, in lower case. Holds "" if the pattern needs none."""
    return _alternatives(_TOKEN.finditer(pattern.lower()))


def _alternatives(tokens: Iterator[re.Match[str]]) -> list[str]:
    words: list[str] = []
    parts = [[""]]
    previous = None
    for token in tokens:
        kind = token.lastgroup
        if kind == "close":
            break
        if kind == "bar":
            words += _most_telling(parts)
            parts = [[""]]
        elif kind == "open":
            parts.append(_alternatives(tokens))
        elif kind == "text":
            parts.append([_ESCAPE.sub(r"\1", token[0])])
        elif kind == "wild":
            parts.append([""])
        elif kind == "optional":
            parts[-1] = [parts[-1][0][:-1] if previous == "text" else ""]
        previous = kind
    return words + _most_telling(parts)


def _most_telling(parts: list[list[str]]) -> list[str]:
    return max(parts, key=lambda words: min(map(len, words)))
