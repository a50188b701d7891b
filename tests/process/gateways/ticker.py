"""Counts the ticks of a 50 ms timer, and answers each line with its monotonic clock and that count.

With `heartbeats`, each client is also sent a line every 20 s. The other tickers here do the same in their languages.
"""

import asyncio
import sys
import time

ticks = 0


async def beat(writer):
    while True:
        await asyncio.sleep(20)
        print("sending a heartbeat", flush=True)
        writer.write(b"beat\n")


async def answer(reader, writer):
    beating = asyncio.create_task(beat(writer)) if "heartbeats" in sys.argv else None
    while await reader.readline():
        writer.write(b"%f %d\n" % (time.monotonic(), ticks))
    if beating:
        beating.cancel()


async def main():
    global ticks
    await asyncio.start_server(answer, "0.0.0.0", 7000)
    while True:
        await asyncio.sleep(0.05)
        ticks += 1


asyncio.run(main())
