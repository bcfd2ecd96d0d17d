"""The layout of `--help`: what is required, the other flags in panels, and an example.

The panels are plain text, since importing rich to draw them would slow every `--help`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from xrayprep_cli.flags import PlainCommand


class Panel(NamedTuple):
    """A heading, and the flags that go under it, with spaces between them."""

    title: str
    flags: str


_SPLITS = Panel("Splits", "--ratios --group-by --resplit --prune --keep-splits")
_RECIPE = Panel("Enhancement", "--enhance --recipe --alpha --fusion --emphasis --unsharp --set")
_COPIES = Panel("Augmentation", "--copies --max-shift --flips --quarter-turns")
_CHECKS = Panel("Checks", "--strict --ignore --allow-leaks --group-by --image-size --config")
_WHEELS = Panel("Simulated wheels", "--size --sound-share --kind --defect-size --contrast")
_ONTO = Panel(
    "Defects in real radiographs, with --onto", "--onto --defects --moved-share --negative"
)
_NETWORK = Panel("Model", "--model --image-size --tile")
_WEIGHTS = Panel("First weights", "--pretrained --pretrained-name --pretrained-file --weights")
_TRAINING = Panel("Training", "--epochs --time --resume --batch --recipe --learning-rate")
_PLANTING = Panel(
    "Planted defects",
    "--simulate --plant --kind --defect-size --contrast --pixel-size --negative --false-calls",
)
_SCORING = Panel("Scoring", "--weights --predictions --split --group-by --iou --target-recall")
_DETECTION = Panel("Detection", "--threshold --max-detections --flips")
_PARTS = Panel("Parts", "--views --group-by")
_SIZES = Panel("Millimetres", "--pixel-size --magnification")
_VERDICT = Panel(
    "Verdict", "--fail-on-defect --limits --max-size --max-count --ignore-below --ignore-class"
)
_JUDGE = Panel(
    "Judging the labels",
    "--time --epochs --folds --pretrained --weights --predictions --split --group-by --config",
)
_NEXT = Panel("What to label next", "--unlabelled --next")
_SHARED = (
    Panel(
        "Output",
        "--output --count --to --format --quality --preview --names --html --heatmap "
        "--heatmap-kind --json --force",
    ),
    Panel(
        "Reading labels",
        "--from --images --labels --masks --columns --encoding --rename --drop "
        "--unlabelled-as-sound --originals --line-width",
    ),
    Panel("Reading images", "--page --raw --dark --flat"),
    Panel("Running", "--seed --device --precision --cache --workers --scheduler --skip-bad --help"),
)

PAGES: dict[str, tuple[str, tuple[Panel, ...]]] = {
    "prepare": ("raw/ -o dataset/ --group-by folder", (_SPLITS, _RECIPE, _COPIES, _CHECKS)),
    "enhance": ("raw/ -o to-label/ --recipe strong", (_RECIPE,)),
    "augment": ("dataset/ -o larger/ --copies 3", (_COPIES,)),
    "split": ("raw/ -o divided/ --ratios 8:1:1", (_SPLITS,)),
    "convert": ("raw/ -o yolo/ --to yolo --rename shrinkage=pore", ()),
    "convert-labelme-to-coco": ("raw/ -o instances.json", ()),
    "validate": ("dataset/ --strict --ignore mixed-depth", (_CHECKS,)),
    "stats": ("dataset/ --html report.html", (_CHECKS,)),
    "draw": ("dataset/ -o drawn/", ()),
    "simulate": ("-o raw/ --count 20 --size 512", (_WHEELS, _ONTO)),
    "train": (
        "dataset/ -o run/ --time 15m --pretrained",
        (_TRAINING, _PLANTING, _NETWORK, _WEIGHTS, _CHECKS),
    ),
    "evaluate": ("dataset/ --weights run/best.safetensors -o scores/", (_SCORING, _DETECTION)),
    "qualify": (
        "dataset/ --weights run/best.safetensors -o evidence/",
        (
            Panel("The test", "--weights --split --group-by --limits --measure --size-axis"),
            Panel("Requirements", "--max-a90-95 --min-found --max-rejected --max-passed"),
            _DETECTION,
            _SIZES,
            _PLANTING,
        ),
    ),
    "review": ("dataset/ -o review/ --time 15m --pretrained", (_JUDGE, _NEXT)),
    "detect": (
        "new/ --weights run/best.safetensors -o marked/",
        (_DETECTION, _SIZES, _VERDICT, _PARTS, Panel("Streams", "--watch --null --wait")),
    ),
    "serve": (
        "--weights wheel.onnx --limits limits.toml --views 4",
        (
            Panel("Listening", "--host --port --token --max-request --max-queue"),
            _PARTS,
            _DETECTION,
            _SIZES,
            _VERDICT,
        ),
    ),
    "report": (
        "inspections/ -o night.html --since 22:00 --until 06:00",
        (Panel("Which parts", "--since --until --part"),),
    ),
    "export": ("--weights run/best.safetensors -o wheel.onnx", (_DETECTION,)),
}
"""Each command's example, and the panels that it has before the shared ones."""


class PanelCommand(PlainCommand):
    """A command whose help follows its entry in `PAGES`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write each flag under the first panel that lists it, and end with the example."""
        example, own = PAGES[str(self.name)]
        panels = (*own, *_SHARED)
        rows: dict[str, list[tuple[str, str]]] = {"Required": []}
        rows |= {panel.title: [] for panel in panels}
        for parameter in self.get_params(ctx):
            titles = (
                each.title for each in panels if set(parameter.opts) & set(each.flags.split())
            )
            title = "Required" if parameter.required else next(titles, "Other")
            if record := parameter.get_help_record(ctx):
                name, text = record[0].removesuffix(" <str>"), record[1].removesuffix("[required]")
                rows.setdefault(title, []).append((name, text))
        for title, records in rows.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)
        formatter.write(f"\nExample:\n  xrayprep {self.name} {example}\n")
