from .fast import enhance_image
from .fusion import fuse_exposures, fuse_virtual_exposures, virtual_exposures
from .preview import preview_sheet
from .recipe import RECIPES, Recipe, StoredRecipe, changed, load_recipe, stored_recipe
from .stages import blend, emphasise, enhance_stages, quantise, unsharp_mask
from .window import (
    Bends,
    Window,
    find_window,
    normalise,
    recipe_window,
)

__all__ = [
    "RECIPES",
    "Bends",
    "Recipe",
    "StoredRecipe",
    "Window",
    "blend",
    "changed",
    "emphasise",
    "enhance_image",
    "enhance_stages",
    "find_window",
    "fuse_exposures",
    "fuse_virtual_exposures",
    "load_recipe",
    "normalise",
    "preview_sheet",
    "quantise",
    "recipe_window",
    "stored_recipe",
    "unsharp_mask",
    "virtual_exposures",
]
