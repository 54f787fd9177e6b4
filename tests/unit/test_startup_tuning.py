import dis

from repro.worker.startup_tuning import disassembling_once


def test_remembered_instructions_are_those_of_python_each_time():
    asked = []
    remembered = disassembling_once(lambda x, **options: asked.append(x) or dis.get_instructions(x, **options))
    code = disassembling_once.__code__

    assert list(remembered(code)) == list(remembered(code)) == list(dis.get_instructions(code))
    assert asked == [code]
    assert list(remembered(code, first_line=900)) == list(dis.get_instructions(code, first_line=900))
    assert list(remembered("a + 1")) != list(remembered("a + 2"))
