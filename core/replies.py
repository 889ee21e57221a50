"""A trusted child's replies. Large arrays follow the pickle as they are, which saves copying them thrice."""

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

APART_FROM_BYTES = 1 << 16


def send_reply(connection: "Connection[Any, Any]", message: object) -> None:
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < APART_FROM_BYTES:
            return True
        apart.append(buffer.raw())
        return False

    data = pickle.dumps(message, protocol=5, buffer_callback=stays_inside)
    connection.send((data, [len(view) for view in apart]))
    for view in apart:
        while view:
            view = view[os.write(connection.fileno(), view) :]


def receive_reply(connection: "Connection[Any, Any]") -> Any:
    data, sizes = connection.recv()
    apart = [bytearray(size) for size in sizes]
    for buffer in apart:
        view = memoryview(buffer)
        while view:
            count = os.readv(connection.fileno(), [view])
            if not count:
                raise EOFError
            view = view[count:]
    return pickle.loads(data, buffers=apart)
