"""A stand-in for a terminal, which tells what a user would see on it."""

import io
import re
import sys
import threading

from jaxpaged import progress

HEIGHT = 4
WRAPPING = re.compile(r"\x1b\[\?7[hl]")  # Its lines have no end, so these change nothing.


class Terminal(io.StringIO):
    def __init__(self, is_tty=True):
        super().__init__()
        self.is_tty = is_tty
        self.changed = threading.Condition()

    def isatty(self):
        return self.is_tty

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def lines(self):
        """Those on the screen, after any that have scrolled off its top."""
        lines, top, row, column, saved = [""] * HEIGHT, 0, 0, 0, (0, 0)
        for code in re.findall(r"\x1b\[?.|.", WRAPPING.sub("", self.getvalue()), re.DOTALL):
            at = top + row
            if code in ("\n", "\x1bD"):
                column = 0 if code == "\n" else column
                if row < HEIGHT - 1:
                    row += 1
                else:
                    top, lines = top + 1, [*lines, ""]
            elif code == "\r":
                column = 0
            elif code == "\x1b[A":
                row = max(0, row - 1)
            elif code == "\x1b7":
                saved = row, column
            elif code == "\x1b8":
                row, column = saved
            elif code == "\x1b[J":
                lines[at:] = [lines[at][:column]] + [""] * (len(lines) - at - 1)
            else:
                lines[at] = lines[at][:column].ljust(column) + code + lines[at][column + 1 :]
                column += 1
        return [line.rstrip() for line in lines]

    def wait_for(self, pattern):
        with self.changed:
            found = self.changed.wait_for(lambda: re.search(pattern, "\n".join(self.lines())), 30)
            assert found, self.lines()
            return self.lines()


def attach_terminal(monkeypatch, delay=0, is_tty=True):
    """Call it in the test itself: pytest puts its own stderr back after the fixtures."""
    terminal = Terminal(is_tty)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(progress, "_TICK", 0.002)
    return terminal
