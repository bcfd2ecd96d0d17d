import math
import subprocess
import sys

import msgspec
import pytest

from xrayprep.enhancement import RECIPES, Recipe, StoredRecipe, load_recipe, stored_recipe
from xrayprep.errors import UsageError

NUMBERS = [name for name, kind in Recipe.__annotations__.items() if kind is not bool]


def test_recipes_load_without_numpy_or_opencv():
    code = (
        "import sys; from xrayprep.enhancement import load_recipe; load_recipe('strong');"
        "assert not {'numpy', 'cv2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", RECIPES)
def test_json_holds_every_setting(name):
    text = msgspec.json.encode(load_recipe(name))
    assert set(msgspec.json.decode(text)) == set(Recipe.__struct_fields__)
    assert msgspec.json.decode(text, type=Recipe) == RECIPES[name]


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_recipe_comes_back(name):
    settings = RECIPES[name].settings
    assert stored_recipe(settings) == RECIPES[name]
    assert {msgspec.convert(settings, StoredRecipe)} == {RECIPES[name]}
    assert ("emphasis_noise" in settings) != name.startswith("fixed")


def test_equal_recipes_give_equal_json():
    assert msgspec.json.encode(Recipe(alpha=1)) == msgspec.json.encode(Recipe(alpha=1.0))


@pytest.mark.parametrize("name", NUMBERS)
def test_a_bad_number_is_named(name):
    for value in (-1, 1000, math.nan, math.inf, "1", True, None):
        with pytest.raises(ValueError, match=f"^{name} must be"):
            Recipe(**{name: value})


def test_a_file_changes_its_base(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('base = "strong"\nunsharp = false\nalpha = 2', encoding="utf-8-sig")
    expected = msgspec.structs.replace(RECIPES["strong"], unsharp=False, alpha=2.0)
    assert load_recipe(path) == load_recipe(str(path)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"alhpa = 1", "unknown setting 'alhpa' .did you mean 'alpha'"),
        (b"base = 'strnog'", "base must be .* .did you mean 'strong'"),
        (b"base = [1]", "base must be"),
        (b"alpha = nan", "alpha must be a number"),
        (b"emphasis_levels = 3.5", "emphasis_levels must be a whole number"),
        (b"[fusion]\ntoe = 1", "fusion must be true or false"),
        (b"alpha = ", "it is not valid TOML"),
        (b"\xff\xfea\x00", "it is not valid TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    path = tmp_path / "mine.toml"
    path.write_bytes(content)
    with pytest.raises(UsageError, match=f"mine.toml: {message}"):
        load_recipe(path)


def test_what_is_no_recipe_is_refused(tmp_path):
    with pytest.raises(UsageError, match="did you mean 'strong'"):
        load_recipe("Strong!")
    with pytest.raises(UsageError, match="cannot read"):
        load_recipe(tmp_path)
