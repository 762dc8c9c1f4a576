"""Unrolls LSTM, GRU and RNN layers over their fixed length. All steps share their kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from infersweep_tvm.frontend.expansions.loops import LONGEST
from infersweep_tvm.frontend.expansions.writer import Rule, Writer

_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


class _Direction:
    """One direction of a layer. A state is [batch, hidden]."""

    def __init__(self, w: Writer, number: int) -> None:
        self.w, self.number, self.kind = w, number, w.node.op_type
        self.size, count = w.shape(w.inputs[2])[-1], len(_USUAL[self.kind])
        named = [name.decode() for name in w.settings.get("activations", ())]
        self.activations = named[number * count :][:count] or _USUAL[self.kind]
        self.width = _GATES[self.kind] * self.size
        self.recurrence = self.weights(2)

    def weights(self, place: int, start: int = 0, stop: int | None = None) -> str:
        """This direction's part of an input, transposed. It stays a constant if it is one."""
        w, name = self.w, self.w.inputs[place]
        if (stored := w.value(name)) is not None:
            return w.constant(stored[self.number, start:stop].T)
        return w.Transpose(w.Slice(self.own(name), [start], [stop or self.width], [0]))

    def own(self, name: str, axis: int = 0) -> str:
        return self.w.Gather(name, np.int64(self.number), axis=axis)

    def biased(self, value: str, start: int, stop: int) -> str:
        return self.w.Add(value, self.weights(3, start, stop)) if self.w.inputs[3] else value

    def gate(self, gates: str, number: int) -> str:
        return self.w.Slice(gates, [number * self.size], [(number + 1) * self.size], [1])

    def activate(self, which: int, value: str) -> str:
        limit = self.w.settings.get("clip")
        value = self.w.Clip(value, -limit, limit) if limit else value
        return str(getattr(self.w, self.activations[which])(value))

    def recurring(self, hidden: str) -> str:
        return self.biased(self.w.MatMul(hidden, self.recurrence), self.width, 2 * self.width)


def _lstm(d: _Direction, given: str, hidden: str, cell: str) -> list[str]:
    w = d.w
    gates = w.Add(d.recurring(hidden), given)

    def opened(number: int, state: str) -> str:
        value = d.gate(gates, number)
        if w.inputs[7]:  # peepholes
            value = w.Add(value, w.Mul(d.weights(7, number * d.size, (number + 1) * d.size), state))
        return d.activate(0, value)

    new = d.activate(1, d.gate(gates, 3))
    cell = w.Add(w.Mul(opened(2, cell), cell), w.Mul(opened(0, cell), new))
    return [w.Mul(opened(1, cell), getattr(w, d.activations[2])(cell)), cell]


def _gru(d: _Direction, given: str, hidden: str) -> list[str]:
    w, own = d.w, d.recurring(hidden)
    update, reset = (d.activate(0, w.Add(d.gate(given, n), d.gate(own, n))) for n in (0, 1))
    if w.settings.get("linear_before_reset"):
        past = w.Mul(reset, d.gate(own, 2))
    else:
        past = d.gate(d.recurring(w.Mul(reset, hidden)), 2)
    new = d.activate(1, w.Add(d.gate(given, 2), past))
    return [w.Add(w.Mul(w.Sub(1.0, update), new), w.Mul(update, hidden))]


def _rnn(d: _Direction, given: str, hidden: str) -> list[str]:
    return [d.activate(0, d.w.Add(d.recurring(hidden), given))]


def _unrolled(step: Callable[..., list[str]]) -> Rule:
    def rule(w: Writer) -> list[str]:
        length, batch, _ = w.shape(w.inputs[0])
        lengths = w.value(w.inputs[4]) if w.inputs[4] else np.array(length)
        if length > LONGEST:
            raise w.unsupported(f"over more than {LONGEST} steps")
        unusual = {"layout", "input_forget", "activation_alpha", "activation_beta"}
        if any(map(w.settings.get, unusual)) or w.dtype(w.inputs[0]) != np.float32:
            raise w.unsupported("with these attributes, or in this type")
        is_ragged = lengths is None or (lengths != length).any()
        direction, runs = w.settings.get("direction", b"forward"), []
        for number in range(2 if direction == b"bidirectional" else 1):
            d, zeros = (
                _Direction(w, number),
                np.zeros((batch, w.shape(w.inputs[2])[-1]), np.float32),
            )
            given = d.biased(w.MatMul(w.inputs[0], d.weights(1)), 0, d.width)
            firsts = w.inputs[5 : 7 if step is _lstm else 6]
            states = [d.own(name) if name else w.constant(zeros) for name in firsts]
            outputs: list[Any] = [None] * length
            for t in range(length)[:: -1 if number or direction == b"reverse" else 1]:
                now = w.Reshape(w.Slice(given, [t], [t + 1], [0]), [batch, d.width])
                after = step(d, now, *states)
                outputs[t] = after[0]
                if is_ragged:  # past a row's end its state stays, and its output is 0
                    inside = w.Reshape(w.Greater(w.inputs[4], np.int32(t)), [batch, 1])
                    after = [
                        w.Where(inside, new, old) for new, old in zip(after, states, strict=True)
                    ]
                    outputs[t] = w.Where(inside, outputs[t], zeros)
                states = after
            every = w.Reshape(w.Concat(*outputs, axis=0), [length, 1, batch, d.size])
            runs.append([every, *(w.Reshape(state, [1, batch, d.size]) for state in states)])
        return [
            w.Concat(*parts, axis=int(not n)) for n, parts in enumerate(zip(*runs, strict=True))
        ]

    return rule


RULES: dict[str, Rule] = {"LSTM": _unrolled(_lstm), "GRU": _unrolled(_gru), "RNN": _unrolled(_rnn)}
