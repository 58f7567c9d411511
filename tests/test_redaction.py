import logging
import pickle
from pathlib import Path

import pytest

from clms_monai import redaction
from clms_monai.errors import InputError
from clms_monai.redaction import contains_phi, create_phi_tokens, get_logger, redact_text, register_path

PHI_TOKENS = create_phi_tokens("Müller^Long", "4711", "19500131")
PATH = Path("/export/Müller, Long (1)/t2")


@pytest.fixture(autouse=True)
def register_only_example_path(monkeypatch):
    monkeypatch.setattr(redaction, "_phi_components", set())
    register_path(PATH, PHI_TOKENS)


@pytest.mark.parametrize("text", ["MÜLLER_L", "Muller", "Mu\u0308ller", "müllerlong", "1950-01-31", "t2_long"])
def test_spelling_of_phi_is_detected(text):
    assert contains_phi(text, PHI_TOKENS)


def test_pseudonym_is_not_phi():
    assert create_phi_tokens("ProstateX-0000", "ProstateX-0000", "") == frozenset()


def test_input_error_is_redacted():
    assert str(InputError(f"{PATH}: failed.")) == "/export/***/t2: failed."


def test_input_error_can_be_pickled():
    assert pickle.loads(pickle.dumps(InputError(f"{PATH}"))).args == ("/export/***/t2",)


def test_os_error_text_is_redacted():
    assert redact_text(str(PermissionError(13, "Denied", str(PATH)))) == "[Errno 13] Denied: '/export/***/t2'"


def test_lowercase_name_is_redacted_only_within_a_path():
    register_path(Path("/export/long"), PHI_TOKENS)
    assert redact_text("/export/long: too long") == "/export/***: too long"


def test_log_arguments_are_redacted(caplog):
    get_logger("clms_monai.example").warning("%s: 5%% done", PATH)
    assert caplog.messages == ["/export/***/t2: 5% done"]


def test_logged_traceback_is_redacted(caplog):
    try:
        raise RuntimeError(PATH)
    except RuntimeError:
        get_logger("clms_monai.example").exception("Failed.")
    assert "RuntimeError: /export/***/t2" in caplog.text


def test_log_record_names_the_caller(caplog):
    get_logger("clms_monai.example").warning("Message.")
    assert caplog.records[0].funcName == "test_log_record_names_the_caller"


def test_logging_leaves_the_logger_unchanged():
    get_logger("clms_monai.example").warning("Message.")
    logger = logging.getLogger("clms_monai.example")
    assert (logger.filters, logger.handlers, logger.level) == ([], [], logging.NOTSET)


def test_all_modules_use_the_redacting_logger():
    source_paths = Path(redaction.__file__).parent.rglob("*.py")
    assert [path for path in source_paths if "getLogger(__name__)" in path.read_text(encoding="utf-8")] == []
