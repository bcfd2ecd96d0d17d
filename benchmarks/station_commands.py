"""Time `qualify`, `review` and `report` as whole processes, on a small and a larger input each.

    python benchmarks/station_commands.py WORK [qualify] [review] [report] [part]

It needs no model: the table, the detections and the record are made up, once, in WORK.
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from timing import claim, measure, ours, print_table

ROWS = {
    "qualify": (
        "table",
        (200, 10_000),
        "qualify {0}/trials.csv -o out",
        "qualify('{0}/trials.csv', output='out')",
    ),
    "review": (
        "labels",
        (200, 2_000),
        "review {0}/in -o out --predictions {0}/found.jsonl",
        "review('{0}/in', 'out', d.Predictions('{0}/found.jsonl'))",
    ),
    "report": ("record", (500, 20_000), "report {0} -o out.html", "report('{0}', 'out.html')"),
    "part": (
        "record",
        (500, 20_000),
        "report {0} -o out.html --part W7",
        "report('{0}', 'out.html', part='W7')",
    ),
}


def table(folder, rows, rng):
    """Parts with two flaws, each read twice."""
    sizes = np.exp(rng.normal(0, 0.7, rows // 2)).repeat(2)
    hits = rng.logistic(size=rows) < 4 * np.log(sizes) + 1
    lines = (f"W{at // 4},{at // 2},{sizes[at]:.4f},{hits[at]:d}\n" for at in range(rows))
    (folder / "trials.csv").write_text("Part,Flaw,Length (mm),Found\n" + "".join(lines))


def labels(folder, images, rng):
    """Images of 96 pixels with three spots, and a model that finds them and ten faint others."""
    from xrayprep.images import encode_image

    (folder / "in").mkdir()
    with open(folder / "found.jsonl", "w") as found:
        for number in range(images):
            pixels, path = rng.normal(100, 5, (96, 96)), folder / f"in/{number}.png"
            corners, shapes, detections = rng.integers(4, 80, (13, 2)).tolist(), [], []
            for at, (x, y) in enumerate(corners):
                label, real = ("pore", "slag")[at % 2], at < 3
                score, bbox = rng.uniform(0.3, 0.9) / (1 if real else 4), [x, y, 10, 10]
                detections.append({"label": label, "score": score, "bbox": bbox})
                if real:
                    pixels[y : y + 10, x : x + 10] += 20
                    points = rng.normal([[x, y], [x + 10, y + 10]]).tolist()
                    shapes.append({"label": label, "shape_type": "rectangle", "points": points})
            path.write_bytes(encode_image(pixels.astype(np.uint8), ".png"))
            path.with_suffix(".json").write_text(
                json.dumps({"imagePath": path.name, "shapes": shapes})
            )
            print(json.dumps({"path": str(path), "detections": detections}), file=found)


def record(folder, parts, rng):
    """One view for each part, and in every other one two defects with 24 points."""
    from xrayprep.text import ascii_json
    from xrayprep_detector import Detection
    from xrayprep_detector.inspection.record import ImageEntry

    ring = np.exp(2j * np.pi * np.arange(24) / 24).view(float).reshape(-1, 2)
    defects = [
        Detection.from_arrays("pore", 0.8, [*centre - 5, *centre + 5], centre + 5 * ring)
        for centre in rng.uniform(20, 550, (200, 2))
    ]
    with open(folder / "record.jsonl", "wb") as file:
        for number in range(1, parts + 1):
            found = tuple(defects[at] for at in rng.integers(200, size=2 * (number % 2)))
            entry = ImageEntry(
                xrayprep="0.2.0",
                model="0" * 64,
                threshold=0.5,
                limits={"max-count": 0},
                version=1,
                number=number,
                time=datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=5 * number),
                part=f"W{number}",
                verdict="reject" if found else "pass",
                reasons=("pore: 2 found, 0 allowed",) if found else (),
                path=f"/camera/W{number}.tif",
                sha256=rng.bytes(32).hex(),
                width=768,
                height=572,
                detections=found,
            )
            file.write(ascii_json(entry))


def made(work, kind, size):
    folder = work / f"{kind}-{size}"
    if not (folder / "done").exists():
        folder.mkdir()
        globals()[kind](folder, size, np.random.default_rng(0))
        (folder / "done").touch()
    return folder.name


def main(work, *chosen):
    work, rows = claim(Path(work)), []
    for name in chosen or ROWS:
        kind, sizes, line, call = ROWS[name]
        for size in sizes:
            folder = made(work, kind, size)
            python = [
                sys.executable,
                "-c",
                f"import xrayprep_detector as d; d.{call.format(folder)}",
            ]
            cli, own = (measure(each, work) for each in (ours(line.format(folder)), python))
            figures = cli.seconds, cli.cpu, own.seconds, own.cpu
            rows.append([f"`{line.format(folder)}`", *(f"{each:.2f}" for each in figures)])
            rows[-1].append(f"{cli.megabytes:.0f}")
    print_table(["Command", "CLI, s", "CPU s", "Python, s", "CPU s", "Peak MB"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
