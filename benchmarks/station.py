"""Is `serve` fit for a line? Many clients on loopback, and then a kill in mid-run.

    python benchmarks/station.py --weights wheel.onnx --size 2048x2048
    python benchmarks/station.py --weights castings.onnx --images castings/ --frames 5000

The model's own time is that of pre-processing, network and decoding of detections, in a loop over
frames that are already in memory. The station's is the time on the clock over the frames answered,
with HTTP, TIFF decoding, the checks, the verdict, the stored picture and the synced record, and
with the clients on the same cores. The two take turns, so that a change in the machine's speed
meets both. It exits 1 if an answer is lost, repeated or not as recorded.
"""

import argparse
import hashlib
import http.client
import io
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import tifffile

from timing import print_table
from xrayprep import read_image
from xrayprep.images import IMAGE_SUFFIXES
from xrayprep.simulation import simulate_wheel
from xrayprep_cli.tuning import keep_freed_memory
from xrayprep_detector import Detector

PICTURES = 16
ROUNDS = 5
BOUNDARY = "a5e1c0d6b9f34e7c8d2b"
STAMP_BITS, STAMP_SIDE = 20, 4
MAIN = "from xrayprep_cli.main import main; main()"


class Frames:
    """A few pictures as TIFF files. Each frame's number is stamped into its last rows.

    No two frames are then the same, so the station has to store a picture of each.
    """

    def __init__(self, pictures):
        self.pictures = pictures
        self._heads = [self._head(each) for each in pictures]
        self._hashes = [hashlib.sha256(each) for each in self._heads]

    @staticmethod
    def _head(pixels):
        tifffile.imwrite(file := io.BytesIO(), pixels)
        data, tail = file.getvalue(), pixels[-STAMP_SIDE:].tobytes()
        assert data.endswith(tail)
        return data[: -len(tail)]

    def chunks(self, number):
        at = number % len(self.pictures)
        rows = self.pictures[at][-STAMP_SIDE:].copy()
        marked = np.repeat(number >> np.arange(STAMP_BITS) & 1, STAMP_SIDE).nonzero()[0]
        rows[:, marked] -= rows[:, marked] // 16
        return self._heads[at], rows.tobytes()

    def sha256(self, number):
        digest = self._hashes[number % len(self.pictures)].copy()
        digest.update(self.chunks(number)[1])
        return digest.hexdigest()


@contextmanager
def running(weights, folder, *flags, main=MAIN):
    """Yield a station's process and its port. It is killed at the end."""
    command = [sys.executable, "-c", main, "serve", "--weights", weights, "-o", folder, *flags]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as started:
        try:
            for line in started.stderr:
                if ready := re.match(r"ready at http://127.0.0.1:(\d+)", line):
                    break
                sys.stderr.write(line)
            else:
                raise RuntimeError("the station did not start")
            threading.Thread(target=sys.stderr.writelines, args=[started.stderr]).start()
            # On Windows, a virtual environment's Python only launches the real one.
            own = psutil.Process(started.pid)
            yield (own.children() or [own])[0], int(ready[1])
        finally:
            started.kill()
            started.wait()


def send(port, frames, numbers, clients, on_answer=lambda count: None):
    """Send each frame once, and return the answers by number. A failure ends its client."""
    waiting, answers, lock = iter(numbers), {}, threading.Lock()

    def client(_):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            while True:
                with lock:
                    number = next(waiting, None)
                if number is None or (answer := _post(connection, frames, number)) is None:
                    return
                with lock:
                    answers[number] = answer
                    on_answer(len(answers))

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return answers


def _post(connection, frames, number):
    field = f'Content-Disposition: form-data; name="images"; filename="{number}.tif"'
    start, end = f"--{BOUNDARY}\r\n{field}\r\n\r\n", f"\r\n--{BOUNDARY}--\r\n"
    body = [start.encode(), *frames.chunks(number), end.encode()]
    headers = {
        "Content-Type": f"multipart/form-data; boundary={BOUNDARY}",
        "Content-Length": sum(map(len, body)),
    }
    try:
        connection.request("POST", "/inspect", body, headers)
        response = connection.getresponse()
        text = response.read()
    except (OSError, http.client.HTTPException):
        return None
    if response.status != 200:
        raise RuntimeError(f"frame {number} was refused: {text.decode()}")
    return text


def compare(folder, frames, answers):
    """Count how the record, read here as plain JSON, differs from the answers that clients got."""
    whole = Path(folder, "record.jsonl").read_bytes().split(b"\n")[:-1]
    entries = {each["number"]: each for each in map(json.loads, whole)}
    names = Counter(each["part"] for each in entries.values() if each["kind"] == "part")

    def as_recorded(number, answer):
        [image] = answer["images"]
        part, view = entries.get(answer["number"], {}), entries.get(image["number"], {})
        return (
            answer["part"] == part.get("part") == f"{number}.tif"
            and (part["verdict"], part.get("reasons", [])) == (answer["verdict"], answer["reasons"])
            and view.get("sha256") == frames.sha256(number)
            and view.get("detections") == image["detections"]
            and Path(folder, view["frame"]).is_file()
        )

    return {
        "answered": len(answers),
        "recorded twice": len(whole) - len(entries) + names.total() - len(names),
        "not as recorded": sum(not as_recorded(n, json.loads(a)) for n, a in answers.items()),
        "recorded, not answered": len(names.keys() - {f"{number}.tif" for number in answers}),
    }


def killed_midway(weights, folder, frames, count, clients, *flags, main=MAIN):
    """Kill a busy station after half of the frames, and have a new one answer those not recorded.

    Returns:
        The comparison after the kill, that after the restart, and whether the old lines were kept.
    """
    record = Path(folder, "record.jsonl")
    with running(weights, folder, *flags, main=main) as (station, port):
        answers = send(
            port, frames, range(count), clients, lambda done: done == count // 2 and station.kill()
        )
    before = compare(folder, frames, answers)
    old = record.read_bytes().rpartition(b"\n")[0]
    known = {each["part"] for each in map(json.loads, old.splitlines()) if each["kind"] == "part"}
    with running(weights, folder, *flags, main=main) as (_, port):
        answers |= send(port, frames, [n for n in range(count) if f"{n}.tif" not in known], clients)
    return before, compare(folder, frames, answers), record.read_bytes().startswith(old)


class Clock:
    """Adds up the seconds on the clock and a process's seconds on all cores, over some frames."""

    def __init__(self, process):
        self.process, self.frames, self.seconds = process, 0, np.zeros(2)

    def _now(self):
        return np.array([time.perf_counter(), sum(self.process.cpu_times()[:2])])

    @contextmanager
    def over(self, frames):
        start = self._now()
        yield
        self.seconds += self._now() - start
        self.frames += frames

    @property
    def milliseconds(self):
        return 1000 * self.seconds / self.frames


def under_load(weights, folder, frames, count, clients, *flags):
    """Print the times and the memory, and return the comparison with the record."""
    detector, pictures = Detector.load(weights), itertools.cycle(frames.pictures)
    threshold = detector.card.threshold

    def infer(times):
        for pixels in itertools.islice(pictures, times):
            [found] = detector.find_by_class([detector.prepare(pixels)], threshold=threshold)
            detector.describe(found, threshold)

    answers, memory, few = {}, [], max(len(frames.pictures), count // ROUNDS // 10)
    with running(weights, folder, *flags) as (process, port):
        model, busy, lone = Clock(psutil.Process()), Clock(process), Clock(process)

        def sample(_):
            memory[-1].append(process.memory_info().rss / 2**20)

        infer(2)
        for numbers in np.array_split(np.arange(count), ROUNDS):
            with model.over(few):
                infer(few)
            memory.append([])
            with busy.over(len(numbers)):
                answers |= send(port, frames, numbers.tolist(), clients, sample)
        with lone.over(few):
            answers |= send(port, frames, range(count, count + few), 1)

    rows = {"Model alone": model, f"Station, {clients} clients": busy, "Station, 1 client": lone}
    print_table(
        ["", "Frames", "ms a frame", "Added", "CPU ms a frame", "Added"],
        [[name, str(each.frames), *_added(each, model)] for name, each in rows.items()],
    )
    print_table(
        ["Resident MB in round", *map(str, range(1, ROUNDS + 1))],
        [
            [name, *(f"{statistic(each):.0f}" for each in memory)]
            for name, statistic in (("Median", statistics.median), ("Most", max))
        ],
    )
    verdicts = Counter(json.loads(each)["verdict"] for each in answers.values())
    print(f"Verdicts: {dict(verdicts)}\n")
    return {"sent": count + few} | compare(folder, frames, answers)


def _added(clock, base):
    for own, theirs in zip(clock.milliseconds, base.milliseconds, strict=True):
        yield from (f"{own:.1f}", f"{own / theirs - 1:+.1%}")


def load_pictures(folder, size):
    if folder is None:
        size = tuple(map(int, size.split("x")))
        return [simulate_wheel(size, rng=n, defects=n % 3).pixels for n in range(PICTURES)]
    paths = sorted(each for each in folder.rglob("*") if each.suffix.lower() in IMAGE_SUFFIXES)
    spread = paths[:: max(1, len(paths) // PICTURES)][:PICTURES]
    return [read_image(each, grey=True).pixels for each in spread]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weights", required=True)
    parser.add_argument("--frames", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--size", default="2048x2048", help="of the simulated wheels")
    parser.add_argument("--images", type=Path, help="a folder of raw frames to send instead")
    parser.add_argument("--kill-frames", type=int, default=400, help="in the run that is killed")
    parser.add_argument("--work", type=Path, help="a folder on the disk that is to be tested")
    given, flags = parser.parse_known_args()  # Other flags, such as --limits, go to the station.

    keep_freed_memory(network=True)  # As the station does.
    frames = Frames(load_pictures(given.images, given.size))
    with tempfile.TemporaryDirectory(dir=given.work) as work:
        weights, clients = given.weights, given.clients
        load = under_load(weights, f"{work}/load", frames, given.frames, clients, *flags)
        killed, restarted, kept = killed_midway(
            weights, f"{work}/kill", frames, given.kill_frames, clients, *flags
        )
    rows = {f"{load['sent']} sent": load, "Killed midway": killed, "And restarted": restarted}
    print_table(["", *killed], [[name, *(str(r[k]) for k in killed)] for name, r in rows.items()])
    print(f"The lines from before the kill are {'unchanged' if kept else 'CHANGED'}.")
    lost = load["sent"] - load["answered"]
    lost += given.kill_frames - restarted["answered"] - restarted["recorded, not answered"]
    wrong = sum(each["recorded twice"] + each["not as recorded"] for each in rows.values())
    sys.exit(bool(lost or wrong or not kept))


if __name__ == "__main__":
    main()
