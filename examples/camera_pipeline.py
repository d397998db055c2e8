"""Frames pass from a camera through a filter to a display, in three processes, with no copy.

python examples/camera_pipeline.py

Each stage works on the frame in place and moves it on. Fresh shared memory costs far more than a
copy, so the display moves each buffer back to the camera, which fills it again.

A slow viewer watches too. Sent every frame, it would fall ever further behind, or hold the camera
up. So it asks for a preview when it is ready for one, and gets the newest.
"""

import asyncio
import multiprocessing
import sys
import time

import numpy as np

import msgxfer

SHAPE = (1080, 1920, 3)
BUFFERS = 3
FRAMES = 300


async def invert(camera_address: str) -> None:
    async with msgxfer.listen("127.0.0.1:0") as listener, msgxfer.connect(camera_address) as camera:
        await camera.send(listener.address)
        async with await listener.accept() as display:
            async for frame in camera:
                np.invert(frame["pixels"], out=frame["pixels"])
                await display.send(frame, move=True)


async def show(camera_address: str, filter_address: str) -> None:
    async with msgxfer.connect(camera_address) as camera, msgxfer.connect(filter_address) as source:
        async for frame in source:
            pixels = frame["pixels"]
            if not (pixels[::100, ::100] == 255 - frame["number"] % 256).all():
                raise ValueError(f"frame {frame['number']} is wrong")
            await camera.send(pixels, move=True)


async def watch(camera_address: str) -> None:
    numbers = []
    async with msgxfer.connect(camera_address) as camera:
        while FRAMES - 1 not in numbers:
            preview = await camera.request(None)
            if not (preview["pixels"] == preview["number"] % 256).all():
                raise ValueError(f"the preview of frame {preview['number']} is wrong")
            numbers.append(preview["number"])
            await asyncio.sleep(0.1)
        print(f"The viewer saw {len(numbers)} previews, up to frame {numbers[-1]}", flush=True)


def run_stage(stage, *addresses: str) -> None:
    asyncio.run(stage(*addresses))


def start_stage(stage, *addresses: str) -> None:
    context = multiprocessing.get_context("spawn")
    context.Process(target=run_stage, args=(stage, *addresses)).start()


async def capture(
    to_filter: msgxfer.Endpoint, from_display: msgxfer.Endpoint, newest: dict
) -> None:
    unused = [msgxfer.shared_empty(SHAPE, np.uint8) for _ in range(BUFFERS)]
    for number in range(FRAMES):
        pixels = unused.pop() if unused else await from_display.recv()
        pixels.fill(number % 256)
        newest.update(number=number, pixels=pixels[::40, ::40].copy())
        await to_filter.send({"number": number, "pixels": pixels}, move=True)
    for _ in range(BUFFERS):
        await from_display.recv()


async def main() -> None:
    newest = {"number": 0, "pixels": np.zeros((27, 48, 3), np.uint8)}
    async with msgxfer.listen("127.0.0.1:0") as listener:
        start_stage(watch, listener.address)
        async with await listener.accept() as viewer:
            previews = asyncio.create_task(viewer.serve(lambda _: newest))
            start_stage(invert, listener.address)
            async with await listener.accept() as to_filter:
                start_stage(show, listener.address, await to_filter.recv())
                async with await listener.accept() as from_display:
                    start = time.perf_counter()
                    await capture(to_filter, from_display, newest)
                    seconds = time.perf_counter() - start
            await previews
    moved = to_filter.stats.bytes_by_channel.get("moved", 0) // np.prod(SHAPE)
    print(f"{FRAMES} frames checked at {FRAMES / seconds:.0f} a second, {moved} of them not copied")


if __name__ == "__main__":
    asyncio.run(main())
    stages = multiprocessing.active_children()
    for process in stages:
        process.join()
    sys.exit(any(process.exitcode for process in stages))
