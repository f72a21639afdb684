import io
import sys
import threading

import pytest
from sketches import sketch

import bbrt
from bbrt import terminal
from bbrt.compiler.frontend import registry
from bbrt.compiler.ir.graph import Operation


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def flush(self):
        self.written.set()


def during_compiles(monkeypatch, action):
    relu = registry.operator_of(Operation("", "Relu", 21))
    function = relu.function
    monkeypatch.setattr(relu, "function", lambda x: (action(), function(x))[1])


@pytest.fixture
def model():
    return sketch("float[4] x", "y = Relu(x)")


def test_a_slow_compile_is_shown_and_erased(monkeypatch, model):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
    during_compiles(monkeypatch, lambda: screen.written.wait(30))
    bbrt.compile(model)
    _, first, *_, blank, rest = screen.getvalue().split("\r")
    assert first.startswith("bbrt: compiling... ") and blank.isspace() and rest == ""


def test_a_quick_compile_is_not_shown(monkeypatch, model):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 600)
    bbrt.compile(model)
    assert screen.getvalue() == ""


@pytest.mark.parametrize("stream", [Screen(is_terminal=False), None, object()])
def test_without_a_terminal_no_clock_starts(monkeypatch, model, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    counts = [threading.active_count()]
    during_compiles(monkeypatch, lambda: counts.append(threading.active_count()))
    bbrt.compile(model)
    assert counts == [counts[0]] * 2


def test_only_the_outermost_activity_is_shown_as_one_plain_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal=True))
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
    with terminal.progress("loading \x1b[2J" + "x" * 200), terminal.progress("inner"):
        assert screen.written.wait(30)
    lines = screen.getvalue().split("\r")
    assert lines[1].startswith(r"loading \x1b[2Jx") and max(map(len, lines)) < 80 and "inner" not in screen.getvalue()
