"""The watchdog looks at a thread that may still be running."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from shardtrain.comm import diagnosis


def test_no_garbage_is_collected_while_another_threads_frames_are_read():
    """On Python 3.11 that crashes the process, though only if a finalizer lets the thread go on."""
    busy, interrupted, thresholds = threading.get_ident(), set(), gc.get_threshold()

    def note(phase, info):
        interrupted.add(sys._getframe(1).f_code.co_name)

    def look(depth):
        if depth:  # new frames, for each of which the look allocates an object
            return look(depth - 1)
        with ThreadPoolExecutor(1) as watchdog:
            return watchdog.submit(diagnosis.answer, diagnosis.Finding(""), [], busy).result()

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        place, _ = look(50)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert "in look" in place and gc.isenabled()
    assert interrupted and not any(name.startswith("walk_stack") for name in interrupted)
