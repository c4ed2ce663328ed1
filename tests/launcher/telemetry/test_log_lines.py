import logging

from phalanx_launcher.telemetry.logs import _Formatter


def test_a_value_can_forge_neither_a_field_nor_a_line():
    fields = {"plain": "a-1", "count": 2, "spaced": "a outcome=ok", "broken": 'a"\n\x1b\u2028'}
    line = _Formatter("router", as_json=False).format(logging.makeLogRecord({"msg": "ended", **fields}))
    assert line.endswith(r'ended plain=a-1 count=2 spaced="a outcome=ok" broken="a\"\n\u001b\u2028"')
