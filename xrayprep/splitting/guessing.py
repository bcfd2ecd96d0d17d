"""Reading parts from the ways in which people name folders and files.

Taking too much for one part only coarsens the split, while taking too little leaks. So whatever
may be a part is one, but for class names, dates, batches and running numbers. The surest signs
come first: the name of a known part, a serial number, the scheme of earlier batches, and only
then whichever reading fits the new names best.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xrayprep.dataset.model import Sample
from xrayprep.errors import UsageError
from xrayprep.images.header import split_suffix

_Keys = list[str | None]

_MANY = 3
_DEPTHS = range(4)
_SEPARATORS = "-_ .,+#("
_ROBOFLOW = re.compile(r"(?i)(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+")
_COPY_MARKS = re.compile(r"(?:_aug\d+|_sim\d+|~\d+)+$")
_VIEW = re.compile(
    r"(?i)(?<![a-z])(?:(?:view|pos|position|angle|shot|exp|exposure|cam|camera|frame|slice|proj"
    r"|projection|station|tile|crop)[-_ ]?\d+|top|bottom|side|front|back|rear|left|right)"
    r"(?![a-z])|(?<!\d)\d+ ?deg(?![a-z])|(?<=\d)v\d+$"
)
_SERIALS = [
    re.compile(rf"(?i)(?<![a-z])(?:{words})[-_ ]?\d+") for words in ("sn|serial", "part|specimen")
]
_DATE_FOLDERS = re.compile(
    r"(?i)(?<![^/])(?:20\d\d(?:[-_./]w?\d\d){1,2}|\d\d?[-_.]\d\d?[-_.]20\d\d"
    r"|(?:20\d\d[-_ /]?)?(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?"
    r"|aug(?:ust)?|sep(?:tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)(?:[-_ ]?20\d\d)?)/"
)
_DATE = r"(?<!\d)(?:19|20)\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:[0-2]\d|3[01])(?!\d)"
_LIKE_DATE = re.compile(r"(?<!\d)(?:19|20)\d\d[-_.]?\d\d[-_.]?\d\d(?!\d)")
_MAX_VIEWS = 48
_NO_PART = (
    r"(?:batch|lot|day|shift|week|line)(?:[-_ ]?\d+|[-_ ][a-z](?![a-z\d]))?",
    _DATE,
    r"(?:non?[-_ ]?)?defect(?:s|ive)?(?:[-_ ]?free)?|good|bad|n?ok|ng|sound|(?:ab)?normal",
    r"pass(?:ed)?|fail(?:ed)?|positive|negative|train|val|test",
)
_LAYOUT_FOLDER = re.compile(r"(?i)(?:jpeg|png)?(?:images?|imgs?)|data|raw|default")
_IDENTIFIER = re.compile(r"\d|[a-z][A-Z]$|(?:^|[-_ .])[A-Za-z]$")
_FIELD = re.compile(
    rf"[^{_SEPARATORS}]*\d(?=[A-Za-z]$)|[^{_SEPARATORS}]+(?=[{_SEPARATORS}]+[^{_SEPARATORS}])"
)
_NUMBERED = re.compile(r"(.*[^\W\d_])(?:[-_ ]*\d+|[-_ ][A-Za-z])")


class UnclearPartsError(UsageError):
    """Names that may or may not tell the parts."""

    def __init__(self, doubt: str) -> None:
        advice = "pass --group-by folder, --group-by REGEX, or --group-by none if each is its own"
        super().__init__(f"cannot tell which images show one part: {doubt}; {advice}")
        self.doubt = doubt


class _Name(NamedTuple):
    """A path without the words that name no part.

    Attributes:
        folders: Its folders, from the top.
        stem: Its file name.
        prefixes: The starts of that name which may identify a part, shortest first.
        view: It names a view, as `view3` or `top` do.
    """

    folders: list[str]
    stem: str
    prefixes: list[str]
    view: bool


def roboflow_original(name: str) -> str | None:
    """Return the name of the upload that a Roboflow export's file is a copy of."""
    match = _ROBOFLOW.match(posixpath.basename(name)) if ".rf." in name else None
    return match[1] if match else None


def guess_parts(samples: Sequence[Sample], recorded: _Keys, homes: Sequence[str]) -> _Keys:
    """Return the recorded parts, and for images without a group what their names suggest.

    Args:
        samples: The images.
        recorded: The parts that are known. New names are read in the way that gives these.
        homes: The folder around each one's relative path, or an empty string.

    Raises:
        UnclearPartsError: The names can be read in more than one way.
    """
    if all(sample.group for sample in samples):
        return recorded
    noise = _noise({each.label for sample in samples for each in sample.defects})
    names = [_parse(s.name, home, noise) for s, home in zip(samples, homes, strict=True)]
    serials = _serials(samples)
    pairs = (*zip(serials, recorded, strict=True), *zip(recorded, recorded, strict=True))
    known = {_plain(sign): part for sign, part in pairs if part and _plain(sign)}
    alike = _like_recorded(names, recorded, [_without(noise, home) for home in homes])
    parts = list(recorded)
    unknown = [index for index, sample in enumerate(samples) if not sample.group]
    for index in unknown:
        name = names[index]
        signs = map(_plain, (serials[index], *name.folders[::-1], *name.prefixes, name.stem))
        # A bare number or word may be a view's as well as a known part's.
        mentioned = (known[each] for each in signs if len(each) > 1 and each in known)
        parts[index] = next(mentioned, serials[index] or alike[index])
    # `wheel7.tif` belongs with `wheel7_b.tif`.
    stems = {name.stem for name in names if not name.stem.isdigit()}
    if rest := [index for index in unknown if not parts[index]]:
        joining = len(rest) < len(samples)
        keys = _best_reading([names[i] for i in rest], [samples[i] for i in rest], joining=joining)
        dated = _serials_like_dates(samples, recorded, homes)
        for index, key in zip(rest, keys, strict=True):
            namesakes = (each for each in names[index].prefixes if each in stems)
            last = dated[index] or roboflow_original(samples[index].name)
            parts[index] = key or next(namesakes, last)
    for index in unknown:
        if (part := parts[index]) and _plain(part):
            parts[index] = known.setdefault(_plain(part), part)
    # An image that stood alone is a view of the part that later names call after it.
    signs_alone = (serial or name.stem for serial, name in zip(serials, names, strict=True))
    return [
        part or (None if sign.isdigit() else known.get(_plain(sign)))
        for part, sign in zip(parts, signs_alone, strict=True)
    ]


def _plain(key: str | None) -> tuple[str, ...]:
    """Return the words and numbers of a name, so that `SN007` and `sn_7` are one."""
    return tuple(re.findall(r"(?:[1-9]\d*|0(?!\d))|[^\W\d_]+", (key or "").casefold()))


def _serials(samples: Sequence[Sample]) -> _Keys:
    """Return serial numbers such as `SN017`, anywhere in the paths, if images share them."""
    paths = [roboflow_original(each.name) or each.name for each in samples]
    for pattern in _SERIALS:
        keys = [match[0] if (match := pattern.search(path)) else None for path in paths]
        pairs = zip(keys, samples, strict=True)
        originals = {(_plain(key), each.source or each.path) for key, each in pairs if key}
        if _MANY <= _count(key for key, _ in originals) < len(originals):
            return keys
    return [None] * len(samples)


def _serials_like_dates(samples: Sequence[Sample], recorded: _Keys, homes: Sequence[str]) -> _Keys:
    """Return numbers such as `20240312`, unless they are dates in front of a running number.

    They are serial numbers if one of them is no date, or if the same few views follow each.
    """
    paths = [f"{home}/{each.name}" for each, home in zip(samples, homes, strict=True)]
    keys = [next(reversed(_LIKE_DATE.findall(path)), None) for path in paths]
    if any(part and _LIKE_DATE.fullmatch(part) for part in recorded):
        return keys
    sizes = Counter(filter(None, keys))
    if len(sizes) < _MANY or len(sizes) == sizes.total():
        return [None] * len(keys)
    stems = (split_suffix(posixpath.basename(path))[0] for path in paths)
    views = {_LIKE_DATE.sub("", stem) for stem, key in zip(stems, keys, strict=True) if key}
    restarts = len(views) <= min(_MAX_VIEWS, 2 * sizes.total() / 3)
    return (
        keys if restarts or not all(re.match(_DATE, key) for key in sizes) else [None] * len(keys)
    )


def _noise(classes: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern of the words that name no part, which class names are among."""
    words = [re.split(r"[-_ ]+", name) for name in sorted(classes, key=lambda c: (-len(c), c))]
    spelt = ["[-_ ]?".join(map(re.escape, each)) + "s?" for each in words if _is_word(each)]
    return re.compile(rf"(?i)(?<![a-z])(?:{'|'.join((*spelt, *_NO_PART))})(?![a-z])")


def _is_word(pieces: list[str]) -> bool:
    """Classes named `1` or `A` would take their digit or letter out of every part's name."""
    return sum(map(str.isalpha, "".join(pieces))) > 1 or not "".join(pieces).isascii()


def _without(pattern: re.Pattern[str], text: str) -> str:
    pieces = (piece.strip(_SEPARATORS) for piece in pattern.split(text))
    return "_".join(filter(None, pieces))


def _parse(name: str, home: str, noise: re.Pattern[str]) -> _Name:
    *above, file = name.split("/")
    undated = _DATE_FOLDERS.sub("", name).split("/")[:-1]
    whole = roboflow_original(file) or _COPY_MARKS.sub("", split_suffix(file)[0])
    folders = [
        plain
        for folder in undated
        if not _LAYOUT_FOLDER.fullmatch(folder)
        and (plain := _without(noise, _without(_VIEW, folder)))
    ]
    stem = _without(noise, whole)
    if view := _VIEW.search(whole):
        before = _without(noise, whole[: view.start()])
        part = before if _IDENTIFIER.search(before) else _without(noise, _without(_VIEW, whole))
        # A bare `view3.tif` is a view of something: of its folder, whatever that is called.
        if not (part or folders):
            folders = [text for text in (whole[: view.start()], *above[::-1], home) if text][:1]
        return _Name(folders, stem, [part] if part else [], view=True)
    starts = (stem[: field.end()] for field in _FIELD.finditer(stem))
    prefixes = [each for each in starts if _IDENTIFIER.search(each)]
    if any(_VIEW.fullmatch(folder) for folder in above):
        return _Name(folders, stem, prefixes or [stem], view=True)
    return _Name(folders, stem, prefixes, view=False)


def _at(items: Sequence[str], depth: int) -> str | None:
    return items[min(depth, len(items) - 1)] if items else None


def _by_word(names: Sequence[_Name]) -> _Keys:
    return [match[1] if (match := _NUMBERED.fullmatch(name.stem)) else None for name in names]


def _count(keys: Iterable[object]) -> int:
    return len(set(keys) - {None})


def _like_recorded(names: Sequence[_Name], recorded: _Keys, homes: Sequence[str]) -> _Keys:
    """Return the reading of the names that gives most of the recorded parts, if one does."""
    if not any(recorded):
        return recorded
    # The source's own folder is a part's only if it is named like one: `SN8`, and not `inbox`.
    schemes = {_scheme(part) for part in filter(None, recorded)}
    paths = [
        name.folders or ([home] if _scheme(home) in schemes else [])
        for name, home in zip(names, homes, strict=True)
    ]
    readings = [
        *([_at(name.prefixes, depth) for name in names] for depth in _DEPTHS),
        *([_at(path, depth) or None for path in paths] for depth in (-1, *_DEPTHS)),
        _by_word(names),
    ]
    hits = [sum(a == b for a, b in zip(keys, recorded, strict=True) if b) for keys in readings]
    agrees = 2 * max(hits) > sum(map(bool, recorded))
    return readings[hits.index(max(hits))] if agrees else [None] * len(names)


def _scheme(key: str) -> str:
    return re.sub(r"\d+", "0", key.casefold()) if re.search(r"\d", key) else ""


def _best_reading(names: Sequence[_Name], samples: Sequence[Sample], *, joining: bool) -> _Keys:
    levels = [[_at(name.prefixes, depth) for name in names] for depth in _DEPTHS]
    by_name = next((keys for keys in levels if _count(keys) > 1), levels[0])
    # A hash that ends in a letter also has a prefix; it counts once another name shares it.
    shared = Counter(by_name)
    by_name = [
        key
        if key and (shared[key] > 1 or name.view or name.stem[len(key)] in _SEPARATORS)
        else None
        for key, name in zip(by_name, names, strict=True)
    ]
    levels = [[_at(name.folders, depth) for name in names] for depth in _DEPTHS]
    by_folder = max(levels, key=lambda keys: min(_count(keys), _MANY))
    if _count(by_folder) > 1:
        keys = _folders_or_names(by_folder, by_name)
    elif _count(by_name) > 1 or 0 < 2 * sum(map(bool, by_name)) <= len(names):
        keys = by_name
    elif _several_words(keys := _by_word(names)):
        pass
    else:
        sure = any(by_folder) or any(name.view for name in names)
        keys = by_name if any(by_name) else by_folder
        return _one_part(keys, samples, joining=joining, sure=sure)
    _refuse_classes(keys, samples)
    return keys


def _folders_or_names(by_folder: _Keys, by_name: _Keys) -> _Keys:
    pairs = {pair for pair in zip(by_folder, by_name, strict=True) if all(pair)}
    folders, names = {folder or "" for folder, _ in pairs}, {name or "" for _, name in pairs}
    if len(names) < min(_MANY, max(2, len(folders))):
        names_win = False
    elif len(pairs) == len(folders):  # No folder holds two of the names.
        names_win = True
    elif len(pairs) == len(names):  # No name is in two folders.
        names_win = not any(map(_IDENTIFIER.search, folders))
    elif any(map(str.isalpha, "".join(names))):
        folder, name = min(pairs)
        raise UnclearPartsError(f"folders such as {folder!r} and names such as {name!r} disagree")
    else:
        names_win = False
    first, second = (by_name, by_folder) if names_win else (by_folder, by_name)
    return [one or other for one, other in zip(first, second, strict=True)]


def _several_words(keys: _Keys) -> bool:
    """Return whether names such as `anna_1` and `bert_1` number the views of several things."""
    sizes = [size for key, size in Counter(keys).items() if key and size > 1]
    return len(sizes) >= _MANY and 2 * max(sizes) <= len(keys) < 2 * sum(sizes)


def _one_part(keys: _Keys, samples: Sequence[Sample], *, joining: bool, sure: bool) -> _Keys:
    """Judge a name that all images share: it is one part's, or only leads a running number."""
    key = next(filter(None, keys), "")
    if 2 * keys.count(key) <= len(keys):
        return keys
    # The views of a part come from one detector, while scanned films differ in size.
    one_size = _count((each.width, each.height) for each in samples) == 1
    if not (re.search(r"\d", key) and one_size) or (joining and not sure):
        return [None] * len(keys)
    if joining or len(samples) < _MANY:
        return keys
    raise UnclearPartsError(f"they may all be views of {key!r}")


def _refuse_classes(keys: _Keys, samples: Sequence[Sample]) -> None:
    """Doubt plain names of which each goes with a class of its own: they may be its other name."""
    labels: dict[str, Counter[str]] = defaultdict(Counter)
    for key, sample in zip(keys, samples, strict=True):
        if key and (key.isdigit() or not re.search(r"\d", key)):
            labels[key].update({each.label for each in sample.defects} or {""})
    usual = {counts.most_common(1)[0][0] for counts in labels.values()}
    if len(usual) == len(labels) == _count(keys) > 1 and 2 * len(labels) < len(keys):
        raise UnclearPartsError(
            f"names such as {min(labels)!r} may be those of parts or of classes"
        )
