"""Frames pass from a camera through a filter to a display, while a slow viewer watches too.

python examples/camera_pipeline.py

Each stage is a process that takes the newest frame whenever it is ready for one. So the viewer
skips most frames and never falls behind, and the camera keeps its rate.
"""

import multiprocessing
import sys
import time

import numpy as np

from msgxfer import sync

SHAPE = (1080, 1920, 3)
FRAMES = 60
RATE = 30
SPAWN = multiprocessing.get_context("spawn")


def show(name: str, address: str, sign: int, pause: float, ready) -> None:
    with sync.Subscriber(address) as source:
        ready.wait()
        for frame in source:
            if not (frame["pixels"][::100, ::100] == sign * frame["number"] % 256).all():
                sys.exit(f"frame {frame['number']} is wrong")
            time.sleep(pause)
        print(f"The {name} got to frame {frame['number']}, and skipped {source.skipped}.")


def negate(camera_address: str, ready) -> None:
    with sync.Subscriber(camera_address) as camera, sync.Publisher("127.0.0.1:0") as filtered:
        display = SPAWN.Process(target=show, args=("display", filtered.address, -1, 0, ready))
        display.start()
        for frame in camera:
            np.negative(frame["pixels"], out=frame["pixels"])
            filtered.publish(frame)
    display.join()
    sys.exit(display.exitcode)


def main() -> None:
    pixels, ready = np.empty(SHAPE, np.uint8), SPAWN.Barrier(3, timeout=60)
    with sync.Publisher("127.0.0.1:0") as camera:
        SPAWN.Process(target=negate, args=(camera.address, ready)).start()
        SPAWN.Process(target=show, args=("viewer", camera.address, 1, 0.2, ready)).start()
        stages = multiprocessing.active_children()
        ready.wait()
        start = time.perf_counter()
        for number in range(1, FRAMES + 1):
            time.sleep(max(start + number / RATE - time.perf_counter(), 0))
            pixels.fill(number % 256)
            camera.publish({"number": number, "pixels": pixels})
        rate = FRAMES / (time.perf_counter() - start)
    for stage in stages:
        stage.join()
    print(f"The camera made {FRAMES} frames, at {rate:.0f} a second.")
    sys.exit(any(stage.exitcode for stage in stages))


if __name__ == "__main__":
    main()
