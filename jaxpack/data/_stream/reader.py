"""Reading a stream, with the states of its source from which it can be read again."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from jaxpack.data._read.tables import is_hugging_face_stream
from jaxpack.data._state import State

_PROTOCOLS = ("get_state", "set_state"), ("state_dict", "load_state_dict")
# A mark says how many examples had been read, and may hold the source's state at that time.
START: State = {"read": 0}


class Reader:
    """Marks its place once in `interval` examples. A source with no state has only `START`."""

    def __init__(self, examples: Any, interval: int) -> None:
        self._examples = examples
        self._interval = interval
        self._marks = [START]
        self._start = START
        self._is_used = False

    def mark_before(self, example: int) -> State:
        """The last mark from which this example can be read. Earlier ones are forgotten."""
        while len(self._marks) > 1 and self._marks[1]["read"] <= example:
            del self._marks[0]
        return self._marks[0]

    def read(self, mark: State = START, first: int = 0) -> Iterator[tuple[int, object]]:
        """The examples from number `first` on, each with its number."""
        iterator, save, mark = self._open(mark)
        self._marks = [mark]
        for number in itertools.count(mark["read"]):
            if save and number % self._interval == 0 and number > mark["read"]:
                self._marks.append(_mark(number, save()))
                self.mark_before(first)
            try:
                example = next(iterator)
            except StopIteration:
                return
            finally:
                if number == mark["read"] > 0 and is_hugging_face_stream(self._examples):
                    # Or else every later pass over the dataset would begin at this mark.
                    self._examples.load_state_dict({})
            if number >= first:
                yield number, example

    def _open(self, mark: State) -> tuple[Iterator[object], Callable[[], object] | None, State]:
        """As in torchdata, an iterable's state is loaded before `iter`, and an iterator's after."""
        examples = self._examples
        mark = self._start if len(mark) == 1 else mark
        has_state = len(mark) > 1
        methods = _state_methods(examples)
        if methods and has_state:
            methods[1](_state_in(mark))
        iterator = iter(examples)
        if not methods and (methods := _state_methods(iterator)) and has_state:
            methods[1](_state_in(mark))
        if self._is_used and iterator is examples and not (methods and has_state):
            raise ValueError(
                "the stream has been read, and its source cannot go back. "
                "Set the state on a new pack_stream, over a new iterator."
            )
        self._is_used = True
        if not methods:
            return iterator, None, START
        # Before its first example, a Hugging Face stream still has the state of its last use.
        if not has_state and not is_hugging_face_stream(examples):
            mark = self._start = _mark(0, methods[0]())
        return iterator, methods[0], mark


def _state_methods(source: object) -> tuple[Callable[[], object], Callable[[Any], object]] | None:
    for save, load in _PROTOCOLS:
        if hasattr(source, save) and hasattr(source, load):
            return getattr(source, save), getattr(source, load)
    return None


def _mark(read: int, state: object) -> State:
    if isinstance(state, bytes):
        return {"read": read, "bytes": state.decode("latin-1")}
    return {"read": read, "state": copy.deepcopy(state)}


def _state_in(mark: State) -> object:
    return mark["bytes"].encode("latin-1") if "bytes" in mark else copy.deepcopy(mark["state"])
