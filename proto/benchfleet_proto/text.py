"""Text files as people save them."""

import codecs


def encoding_of(data: bytes) -> str:
    """PowerShell writes UTF-16, and Notepad may put a mark before UTF-8. Both codecs drop their mark."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
