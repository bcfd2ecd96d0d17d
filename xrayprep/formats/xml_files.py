"""Parsing XML label files safely, in whichever encoding they declare."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from xrayprep.errors import FileError
from xrayprep.text import malformed, read_text

_DECLARED = re.compile(r"""\s*<\?xml[^>]*?encoding\s*=\s*["']([\w.-]+)""")


def parse_xml(path: Path, encoding: str | None) -> Element:
    """Return a file's root element, with every tag in lower case and without its namespace."""
    try:
        try:
            text = read_text(path)
        except FileError:
            # The XML parser itself cannot read multi-byte code pages such as GBK.
            declared = _DECLARED.match(read_text(path, "latin-1"))
            own = declared and codecs.lookup(declared[1]).name
            text = read_text(path, own if own and own != "utf-8" else encoding)
        if "<!DOCTYPE" in text:  # Only there can entities be declared; the guard is much slower.
            from defusedxml import ElementTree as Defused

            root = Defused.fromstring(text.lstrip())
        else:
            root = ElementTree.fromstring(text.lstrip())
    except LookupError as error:
        raise malformed(path, "it declares an unknown encoding") from error
    except (ElementTree.ParseError, UnicodeError) as error:
        raise malformed(path, f"it is not well-formed XML: {error}") from error
    except ValueError as error:
        raise malformed(path, "it declares XML entities, which are refused") from error
    for element in root.iter():
        if not (tag := element.tag).islower() or "}" in tag:
            element.tag = tag.rpartition("}")[2].lower()
    return root


def text_of(parent: Element | None, tag: str) -> str:
    """Return a child element's text without outer spaces; empty if there is no such child."""
    return "" if parent is None else parent.findtext(tag, "").strip()
