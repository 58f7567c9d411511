import logging

from clms_monai.reporting import plotting


def test_style_context_restores_the_font_logger_level(caplog):
    caplog.set_level(logging.DEBUG, "fontTools")
    with plotting.use_report_style():
        pass
    assert logging.getLogger("fontTools").level == logging.DEBUG


def test_long_text_is_elided_in_the_middle():
    assert plotting.elide_text("abcdefghijklmnop", 9) == "abc…lmnop"
