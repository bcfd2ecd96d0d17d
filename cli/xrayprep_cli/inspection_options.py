"""The flags of `detect` that measure and judge a part."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from xrayprep.errors import UsageError

if TYPE_CHECKING:
    from xrayprep_detector.inspection.acceptance import Limits
    from xrayprep_detector.inspection.measuring import Scale


def measuring(
    pixel_size: Annotated[
        str | None,
        typer.Option(
            metavar="MM|WxH",
            help="Millimetres per pixel at the part, such as 0.2 or 0.2x0.1; by default DICOM's.",
        ),
    ] = None,
    magnification: Annotated[
        float | None,
        typer.Option(
            metavar="FACTOR",
            help="Take --pixel-size as the detector's, and divide sizes at the detector by this.",
        ),
    ] = None,
) -> "Scale":
    """Return what is known of the pixel size."""
    from xrayprep_detector.inspection.measuring import Scale

    if pixel_size is None:
        return Scale(None, magnification)
    width, cross, height = pixel_size.lower().removesuffix("mm").partition("x")
    try:
        sides = float(width), float(height if cross else width)
    except ValueError:
        raise UsageError(
            f"--pixel-size takes millimetres, such as 0.2 or 0.2x0.1, not {pixel_size!r}"
        ) from None
    return Scale(sides if cross else sides[0], magnification)


def judging(
    fail_on_defect: Annotated[
        bool,
        typer.Option(
            "--fail-on-defect",
            help="Exit 1 if a part is rejected: without limits, for any defect. Limits imply it.",
        ),
    ] = False,
    max_size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]SIZE", help="Let defects up to this pass: 1.5mm or 12px. Repeatable."
        ),
    ] = None,
    max_count: Annotated[
        list[str] | None,
        typer.Option(metavar="[CLASS=]N", help="Let up to N defects an image pass. Repeatable."),
    ] = None,
    ignore_below: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[CLASS=]SIZE", help="Smaller defects neither count nor reject. Repeatable."
        ),
    ] = None,
    ignore_class: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS", help="Its defects neither count nor reject. Repeatable."),
    ] = None,
    limits_file: Annotated[
        Path | None,
        typer.Option(
            "--limits",
            metavar="FILE.toml",
            help="These and more: diameter, length, area, porosity, spacing and zones. Flags win.",
        ),
    ] = None,
) -> "Limits | None":
    """Return the limits, or None if no verdict was asked for."""
    flags = {"max_size": max_size, "max_count": max_count, "ignore_below": ignore_below}
    if not (fail_on_defect or ignore_class or limits_file or any(flags.values())):
        return None
    from msgspec.structs import asdict

    from xrayprep_detector.inspection.acceptance import ClassLimits, Limits, load_limits

    changes: dict[str | None, dict[str, Any]] = {
        name: {"ignore": True} for name in ignore_class or ()
    }
    for key, texts in flags.items():
        for text in texts or ():
            name, equals, value = text.rpartition("=")
            flag, own = (
                f"--{key.replace('_', '-')}",
                changes.setdefault(name if equals else None, {}),
            )
            if key in own:
                raise UsageError(f"{flag} {text} repeats a limit that is already given")
            if key == "max_count" and not value.isdecimal():
                raise UsageError(f"{flag} takes a whole number, not {text!r}")
            own[key] = int(value) if key == "max_count" else value
    base = load_limits(limits_file) if limits_file else Limits()
    if not changes:
        return base
    general, classes = changes.pop(None, {}), dict(base.classes)
    for label, own in changes.items():
        settings: dict[str, Any] = asdict(classes.get(str(label), ClassLimits()))
        settings.update({"ignore": False} | own)
        classes[str(label)] = ClassLimits(**settings)
    settings = asdict(base)
    settings.update(general, classes=classes)
    return Limits(**settings)
