#!/usr/bin/env bash
# From raw TIFFs to an exported model that sorts parts into pass, reject and undecided.
# Usage: examples/inspection_line.sh FOLDER
set -euo pipefail
limits="$(cd "$(dirname "$0")" && pwd)/limits.toml"
mkdir -p "$1" && cd "$1"

# COUNT, WHEELS, TRAINING and RECALL change the size of the run.
read -ra wheels <<<"${WHEELS:---size 1024}"
read -ra training <<<"${TRAINING:---time 20m}"

# Simulated wheels stand in for your 16-bit TIFFs with their LabelMe files, and for today's parts.
xrayprep simulate -o raw --count "${COUNT:-300}" "${wheels[@]}"
xrayprep simulate -o today --count 10 --seed 1 --sound-share 0.5 "${wheels[@]}"

xrayprep prepare raw -o dataset
xrayprep train dataset -o run "${training[@]}"

# The threshold is picked on val, in float32 as the exported model computes, and goes into its file.
xrayprep evaluate dataset --weights run/best.safetensors --precision float32 \
  --target-recall "${RECALL:-0.8}" --json >val.json ||
  { [ $? = 1 ] && echo "This model is not fit for a line; going on with its best recall." >&2; }
threshold=$(python3 -c 'import json; print(json.load(open("val.json"))["threshold"])')
xrayprep export --weights run/best.safetensors --threshold "$threshold" -o wheel.onnx

# From here on torch is not needed. The model is tried once on test.
xrayprep evaluate dataset --weights wheel.onnx --split test -o report

# One process answers each raw image as its path arrives. On a line, the paths come from the
# camera's software, or from: inotifywait -m -e close_write --format %w%f today
status=0
find today -name '*.tif' | sort |
  xrayprep detect - --weights wheel.onnx --pixel-size 0.4 \
    --limits "$limits" --images today -o inspected --to pictures --to csv |
  tee verdicts.jsonl |
  python3 -c '
import json, sys
for part in map(json.loads, sys.stdin):
    print(part["verdict"], part["path"], "; ".join(part["reasons"]), flush=True)
' || status=$?

case $status in
0) echo "Every part passed." ;;
1) echo "Some parts were rejected; see inspected/detections.csv." ;;
*) echo "Some parts could not be judged." >&2 ;;
esac
exit $status
