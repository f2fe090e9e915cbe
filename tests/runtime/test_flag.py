import itertools
import sys

from heurcache._runtime.flag import Flag
from tests.cache.helpers import spawn, until
from tests.toy import HANG_S


def test_a_wait_ends_at_its_timeout_unless_the_flag_is_set():
    flag = Flag()
    assert (flag.wait(-5), flag.wait(0.001)) == (False, False)
    flag.set()
    assert (flag.wait(None), flag.wait(float("inf"))) == (True, True)
    flag.is_set = False
    assert not flag.wait(0)


def test_setting_again_wakes_the_waiters_that_an_interrupt_made_it_miss():
    def interrupted_at(line):
        flag, lines = Flag(), itertools.count()
        waiters = [spawn(flag.wait, None) for _ in range(2)]
        until(lambda: len(flag._waiters) == 2)

        def interrupt(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return interrupt

        def set_traced():
            sys.settrace(interrupt)
            flag.set()
            sys.settrace(None)

        error = spawn(set_traced).exception(HANG_S)
        flag.set()
        assert [waiter.result(HANG_S) for waiter in waiters] == [True, True]
        return isinstance(error, KeyboardInterrupt)

    assert next(line for line in range(100) if not interrupted_at(line)) > 4
