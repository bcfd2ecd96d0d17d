"""`xrayprep convert`."""

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import exit_if_bad, print_result


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: options.Out,
    to: options.To = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Convert labels to COCO, LabelMe, YOLO, Pascal VOC or masks."""
    with options.watched(run) as run:
        result = xrayprep.convert(options.source(src), output, to=to, read=read, run=run)
    print_result(result, as_json=as_json)
    exit_if_bad(result.findings, run)
