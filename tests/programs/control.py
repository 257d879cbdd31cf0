"""Runs gpumemctl, and reads its terminal."""

import contextlib
import json
import os
import pty
import select
import subprocess

from programs import BIN, run


class Control:
    """`ctl("ls")` gives the output; with a `status` other than 0, the error as text."""

    def __init__(self, address, *flags):
        self.flags = ["--address", address, *flags]

    def __call__(self, *arguments, status=0, **options):
        result = run("gpumemctl", *self.flags, *arguments, **options)
        assert result.returncode == status, result.stderr
        return result.stderr.decode() if status else result.stdout

    def json(self, *arguments, **options):
        return json.loads(self("--json", *arguments, **options))

    @contextlib.contextmanager
    def start(self, *arguments, **options):
        command = [BIN / "gpumemctl", *self.flags, *map(str, arguments)]
        with subprocess.Popen(command, **options) as process:
            try:
                yield process
            finally:
                process.kill()


class Terminal:
    """Give `end` to a program."""

    def __init__(self):
        self.screen, self.end = pty.openpty()
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.screen)
        os.close(self.end)

    def read_until(self, text):
        while text not in self.unread:
            assert select.select([self.screen], [], [], 60)[0], self.unread
            self.unread += os.read(self.screen, 65536)
        before, _, self.unread = self.unread.partition(text)
        return before


def table(output, heading):
    """The rows under the line that starts with `heading`, by the columns' names."""
    block = next(b for b in output.decode().split("\n\n") if b.startswith(heading + " "))
    head, *rows = ([c.strip() for c in line.split("  ") if c] for line in block.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def publish(stub, name, data, metadata=None, **layouts):
    """A bundle of views of one buffer, which the stub goes on holding."""
    handle = stub.upload(data)
    tensors = [{"name": key, "handle": handle, "layout": value} for key, value in layouts.items()]
    header = {"name": name, "tensor_count": len(tensors), "metadata": metadata}
    return stub.Publish([{"header": header, "tensors": tensors}]).bundle
