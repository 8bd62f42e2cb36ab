"""Runs commands at once, and pauses all the others while one of them trains.

Most of a short run is imports and compiling, which can share a machine. Its timed steps can't. A command's processes
ask for their turn in `turns/sitecustomize.py`. Sharing slows their start-up, so a command takes longer than it would
alone, even with its pauses left out.
"""

import os
import socket
import struct
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

SETTLE_S = 0.1  # for the kernels that the paused processes have queued
STOP_WAIT_S = 2.0  # a process that is setting the GPU up, or giving it back, stops only afterwards
AT_REST = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


class Command:
    def __init__(self, root, arguments, env=os.environ, **options):
        self.folder, self.paused_s = Path(tempfile.mkdtemp(dir=root)), 0.0
        (self.folder / "paused_s").write_bytes(struct.pack("d", 0))
        paths = [str(Path(__file__).resolve().with_name("turns")), *filter(None, [env.get("PYTHONPATH")])]
        environment = env | {"PYTHONPATH": os.pathsep.join(paths), "TURNS_FOLDER": str(self.folder)}
        self.process, self.paused = subprocess.Popen(arguments, env=environment, **options), set()

    def pause(self):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            while running := {root, *root.children(recursive=True)} - self.paused:
                self.paused |= running
                for process in running:
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()

    def wait_until_paused(self, deadline):
        for process in self.paused:
            with suppress(psutil.NoSuchProcess):
                while process.status() not in AT_REST and time.monotonic() < deadline:
                    time.sleep(0.01)

    def resume(self, paused_s):
        self.paused_s += paused_s
        with (self.folder / "paused_s").open("r+b") as file:
            file.write(struct.pack("d", self.paused_s))
        while self.paused:
            with suppress(psutil.NoSuchProcess):
                self.paused.pop().resume()


class SideBySide:
    def __init__(self):
        self.root, self.commands, self.turn = tempfile.mkdtemp(), {}, threading.Lock()
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(f"{self.root}/socket")
        self.server.listen()
        threading.Thread(target=self.give_turns, daemon=True).start()

    def run(self, arguments, **options):
        """Like `subprocess.run`, with the seconds for which it wasn't paused as a second result."""
        with self.turn:
            began, command = time.monotonic(), Command(self.root, arguments, **options)
            self.commands[command.folder.name] = command
        output = command.process.communicate()
        with self.turn:
            del self.commands[command.folder.name]
        took_s = time.monotonic() - began - command.paused_s
        return subprocess.CompletedProcess(arguments, command.process.returncode, *output), took_s

    def give_turns(self):
        while True:
            with self.server.accept()[0] as connection, self.turn, connection.makefile() as lines:
                asking, began = lines.readline().strip(), time.monotonic()
                others = [command for name, command in self.commands.items() if name != asking]
                for command in others:
                    command.pause()
                for command in others:
                    command.wait_until_paused(began + STOP_WAIT_S)
                time.sleep(SETTLE_S)
                with suppress(ConnectionError):  # it has been killed
                    connection.sendall(b"!")
                    connection.recv(1)
                for command in others:
                    command.resume(time.monotonic() - began)
