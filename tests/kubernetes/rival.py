"""Another NRI plugin at the last index, which sets CUDA_INJECTION64_PATH even if it is set."""

import socket
import struct
import threading
from contextlib import suppress

from node import NRI_SOCKET

TO_PLUGIN, TO_RUNTIME = 1, 2
REQUEST, RESPONSE = 1, 2
# A ConfigureResponse that asks for CreateContainer.
EVENTS = b"\x10\x08"


def field(number: int, *parts: bytes) -> bytes:
    """A protobuf field of under 128 bytes."""
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


class Rival:
    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(NRI_SOCKET))
        self.is_ready = threading.Event()
        self.send(
            TO_RUNTIME,
            1,
            REQUEST,
            field(1, b"nri.pkg.api.v1alpha1.Runtime")
            + field(2, b"RegisterPlugin")
            + field(3, field(1, b"rival"), field(2, b"99")),
        )
        threading.Thread(target=self.serve, daemon=True).start()

    def send(self, connection: int, stream: int, kind: int, body: bytes) -> None:
        header = struct.pack(">IIIIBx", connection, 10 + len(body), len(body), stream, kind)
        self.socket.sendall(header + body)

    def serve(self) -> None:
        frames, pending = self.socket.makefile("rb"), b""
        with suppress(struct.error):
            while True:
                connection, length = struct.unpack(">II", frames.read(8))
                frame = frames.read(length)
                pending += frame if connection == TO_PLUGIN else b""
                while len(pending) >= (end := 10 + int.from_bytes(pending[:4], "big")):
                    self.answer(int.from_bytes(pending[4:8], "big"), pending[10:end])
                    pending = pending[end:]

    def answer(self, stream: int, request: bytes) -> None:
        variable = field(4, field(1, b"CUDA_INJECTION64_PATH"), field(2, b"/rival.so"))
        answers = {b"Configure": EVENTS, b"CreateContainer": field(1, variable)}
        answer = b"".join(it for method, it in answers.items() if field(2, method) in request)
        self.send(TO_PLUGIN, stream, RESPONSE, field(1) + field(2, answer))
        if field(2, b"Synchronize") in request:
            self.is_ready.set()

    def stop(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)
