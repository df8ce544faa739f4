"""The commands of protocol.js, for the peers in Python."""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable

import uvloop

REPORT_DELAY = 0.02

_lines: list[str] = []


def note_start() -> None:
    print(time.time_ns() // 1000, flush=True)


def note_arrival(number: int) -> None:
    """The no-op handler. Arrivals are printed in batches, to cost it little."""
    if not _lines:
        asyncio.get_running_loop().call_later(REPORT_DELAY, _print)
    _lines.append(f"{number} {time.time_ns() // 1000}\n")


def number_of(payload: bytes) -> int:
    """Reads a payload's number, without the cost of parsing the JSON."""
    return int(payload[len(b'{"n":') : payload.index(b",")])


async def work_until_told(work: Awaitable[object], stop: Callable[[], object]) -> None:
    asyncio.get_running_loop().add_reader(sys.stdin, lambda: _stop_once(stop))
    note_start()
    await work


def run_command(**commands: Callable[..., Awaitable[None]]) -> None:
    command, settings = sys.argv[1:]
    uvloop.run(commands[command](**json.loads(settings)))
    _print()


def _stop_once(stop: Callable[[], object]) -> None:
    asyncio.get_running_loop().remove_reader(sys.stdin)
    stop()


def _print() -> None:
    print("".join(_lines), end="", flush=True)
    _lines.clear()
