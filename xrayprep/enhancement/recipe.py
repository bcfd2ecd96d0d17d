"""The settings of an enhancement. Importing this module loads neither NumPy nor OpenCV."""

import os
from typing import Any

import msgspec
from msgspec.structs import replace

from xrayprep.errors import UsageError, near_match
from xrayprep.text import StrPath, read_toml

MAX_ALPHA = 100
_RANGES: dict[str, tuple[float, float]] = {
    "alpha": (0, MAX_ALPHA),
    "headroom": (0, 0.4),
    "fusion_exposures": (2, 9),
    "fusion_contrast": (1, 8),
    "fusion_toe": (0.01, 10),
    "emphasis_noise": (0, 1),
    "emphasis_gain": (0, 100),
    "emphasis_fine_gain": (0, 100),
    "emphasis_levels": (2, 10),
    "emphasis_limit": (0.0001, 1),
    "unsharp_amount": (0, 10),
    "unsharp_sigma": (0.3, 16),
}


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Everything besides the pixels that determines an enhanced image.

    Brightness is on a scale from 0 (black) to 1 (white).

    Attributes:
        fusion: Whether to fuse virtual exposures.
        emphasis: Whether to emphasise high frequencies.
        unsharp: Whether to apply the unsharp mask.
        alpha: Original and result are blended at 1 : alpha; 0 to 100.
        headroom: Brightness kept free at each end for what stands out of the image; 0 to 0.4.
        fusion_exposures: Number of virtual exposures; 2 to 9.
        fusion_contrast: Steepness of each exposure's response; 1 to 8.
        fusion_toe: Brightness added before the logarithm; 0.01 to 10. Smaller values favour
            dark, thick sections.
        emphasis_noise: The amplitude to which each octave's noise is raised; 0 to 1. At 0 the
            noise is not measured, and the next two gains are fixed.
        emphasis_gain: The largest multiple of the noise that is added; 0 to 100.
        emphasis_fine_gain: The same for the finest detail, such as hairline cracks; 0 to 100.
        emphasis_levels: Octaves that count as detail, which is then up to about
            `2 ** levels` pixels wide; 2 to 10.
        emphasis_limit: Mean amplitude of an edge at which that gain is halved; 0.0001 to 1.
        unsharp_amount: Multiple of the unsharp mask that is added; 0 to 10.
        unsharp_sigma: Standard deviation of the mask's blur in pixels; 0.3 to 16.

    Raises:
        UsageError: A setting has the wrong type or is out of range. This is a `ValueError`.
    """

    fusion: bool = True
    emphasis: bool = True
    unsharp: bool = True
    alpha: float = 0.5
    headroom: float = 0.08
    fusion_exposures: int = 3
    fusion_contrast: float = 2.0
    fusion_toe: float = 0.25
    emphasis_noise: float = 0.02
    emphasis_gain: float = 100.0
    emphasis_fine_gain: float = 4.2
    emphasis_levels: int = 5
    emphasis_limit: float = 0.001
    unsharp_amount: float = 0.3
    unsharp_sigma: float = 3.2

    def __post_init__(self) -> None:
        for name, kind in Recipe.__annotations__.items():
            value = getattr(self, name)
            if kind is bool:
                if not isinstance(value, bool):
                    raise UsageError(f"{name} must be true or false, not {value!r}")
                continue
            low, high = _RANGES[name]
            is_number = isinstance(value, int | kind) and not isinstance(value, bool)
            if not (is_number and low <= value <= high):
                noun = "a whole number" if kind is int else "a number"
                raise UsageError(f"{name} must be {noun} from {low} to {high}, not {value!r}")
            # Equal recipes must give equal JSON, whether a setting came as 1 or as 1.0.
            msgspec.structs.force_setattr(self, name, kind(value))

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe as images and manifests store it; `stored_recipe` reads it back."""
        settings = msgspec.structs.asdict(self)
        if not self.emphasis_noise:
            del settings["emphasis_noise"]
        return settings


class StoredRecipe(Recipe, frozen=True, kw_only=True):
    """A recipe as a file holds it. One without `emphasis_noise` has fixed gains."""

    emphasis_noise: float = 0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.settings == other.settings

    def __hash__(self) -> int:
        return hash(stored_recipe(self.settings))


_FIXED = Recipe(
    emphasis_noise=0,
    emphasis_gain=38,
    emphasis_fine_gain=7,
    emphasis_levels=4,
    emphasis_limit=0.0025,
    unsharp_amount=0.5,
    unsharp_sigma=2,
)


RECIPES: dict[str, Recipe] = {
    "default": Recipe(),
    "strong": Recipe(alpha=2.0),
    "fixed": _FIXED,
    "fixed-strong": replace(_FIXED, alpha=4.0, emphasis_gain=55.0, emphasis_limit=0.0015),
}
"""The built-in recipes: `default` for training data, `strong` for labelling by eye.

`fixed` and `fixed-strong` do the same jobs without measuring the noise.
"""


def load_recipe(source: StrPath) -> Recipe:
    """Return a built-in recipe by name, or read one from a TOML file.

    The file's keys are `Recipe`'s attributes. Those left out come from the built-in recipe
    that the key `base` names, or else from `default`.

    Raises:
        UsageError: There is no such recipe, or the file or one of its settings is unusable.
    """
    if isinstance(source, str) and source in RECIPES:
        return RECIPES[source]
    if not os.path.exists(source):
        raise UsageError(
            f"no recipe {str(source)!r}{near_match(str(source), RECIPES)}: "
            f"give {', '.join(RECIPES)} or the path of a TOML file"
        )
    settings = read_toml(source)
    try:
        return _from_settings(settings)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None


def _from_settings(settings: dict[str, Any]) -> Recipe:
    base = str(settings.pop("base", "default"))
    if base not in RECIPES:
        raise UsageError(
            f"base must be one of {', '.join(RECIPES)}, not {base!r}{near_match(base, RECIPES)}"
        )
    return changed(RECIPES[base], settings)


def stored_recipe(settings: dict[str, Any]) -> Recipe:
    """Return the recipe that an image or a manifest stores, or raise `UsageError`."""
    return changed(_FIXED, settings)


def changed(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Return a recipe with some settings replaced, or raise `UsageError` naming a bad one."""
    for key in settings:
        if key not in Recipe.__struct_fields__:
            hint = near_match(key, ["base", *Recipe.__struct_fields__])
            raise UsageError(f"unknown setting {key!r}{hint}")
    return Recipe(**msgspec.structs.asdict(recipe) | settings)
