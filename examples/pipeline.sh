#!/usr/bin/env bash
# The steps of `prepare` one by one, with a pipe and a gate.
# Usage: examples/pipeline.sh FOLDER
set -euo pipefail
mkdir -p "$1" && cd "$1"

xrayprep simulate -o raw --count 20 --size 512

# Strongly enhanced pictures for labelling by eye. Piped batches add up in one folder.
find raw -name 'wheel_000*.tif' | xrayprep enhance - --images raw -o to-label --recipe strong
find raw -name 'wheel_001*.tif' | xrayprep enhance - --images raw -o to-label --recipe strong

xrayprep split raw -o divided
xrayprep enhance divided -o enhanced
xrayprep augment enhanced -o dataset --to yolo
xrayprep validate dataset
xrayprep stats dataset --json > stats.json
