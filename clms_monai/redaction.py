"""Redaction of protected health information (PHI) in paths, for every error and log message.

Archives name directories and files after the patient. When a DICOM header is read, the components of its path that
contain the patient's name or birth date are registered here. `InputError` and the loggers of `get_logger` pass their
text through `redact_text`, so other code may put any path into a message.

The registry lives as long as the process and affects messages only. Case ids never depend on it.
"""

import logging
import re
import threading
import traceback
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Any

REDACTED = "***"

_PLACEHOLDER_NAMES = {"anon", "anonymous", "anonymized", "anonymised", "case", "patient", "subject", "test", "unknown"}
_MIN_TOKEN_BYTES = 3
_BIRTH_DATE_DIGITS = 8
_MAX_WORDS_PER_TOKEN = 3
_PATH_SEPARATORS = ("/", "\\")
_COMPONENT_START = re.compile(r"(?<!\w)\S")

_registry_lock = threading.Lock()
_phi_components: set[str] = set()
_phi_component_lengths: set[int] = set()


@lru_cache(maxsize=1024)
def create_phi_tokens(patient_name: str, patient_id: str, birth_date: str) -> frozenset[str]:
    """Return the words of `patient_name` and the digits of `birth_date`, in the form that `contains_phi` expects.

    A `patient_name` that equals `patient_id` is a pseudonym, and yields no token.
    """
    tokens = set()
    name_words = _split_words(patient_name)
    if name_words != _split_words(patient_id):
        for word in [*name_words, "".join(name_words)]:
            if len(word.encode()) >= _MIN_TOKEN_BYTES and not word.isdigit() and word not in _PLACEHOLDER_NAMES:
                tokens.add(word)
    birth_digits = re.sub(r"\D", "", birth_date)
    if len(birth_digits) == _BIRTH_DATE_DIGITS:
        tokens.add(birth_digits)
    return frozenset(tokens)


@lru_cache(maxsize=1024)
def contains_phi(text: str, phi_tokens: frozenset[str]) -> bool:
    """Return whether a word of `text`, or consecutive words as in `LI_NA` and `1950-01-31`, is in `phi_tokens`."""
    words = _split_words(text)
    for start in range(len(words)):
        for word_count in range(1, _MAX_WORDS_PER_TOKEN + 1):
            if "".join(words[start : start + word_count]) in phi_tokens:
                return True
    return False


def register_path(path: Path, phi_tokens: frozenset[str]) -> None:
    """Redact the components of `path` that contain one of `phi_tokens` from all later messages."""
    for component in path.absolute().parts:
        if contains_phi(component, phi_tokens):
            # The message of an OSError quotes its path with repr(), which escapes some characters.
            spellings = {component, repr(component)[1:-1]}
            with _registry_lock:
                _phi_components.update(spellings)
                _phi_component_lengths.update(map(len, spellings))


def redact_path(path: Path, phi_tokens: frozenset[str]) -> str:
    """Register `path` and return it as it may appear in a message."""
    register_path(path, phi_tokens)
    return redact_text(str(path))


def redact_text(text: str) -> str:
    """Return `text` with `***` in place of each registered path component."""
    with _registry_lock:
        lengths = sorted(_phi_component_lengths, reverse=True)
    if not lengths:
        return text
    pieces = []
    copied_until = 0
    for match in _COMPONENT_START.finditer(text):
        start = match.start()
        if start < copied_until:
            continue
        for length in lengths:
            if _is_phi_component(text, start, start + length):
                pieces += [text[copied_until:start], REDACTED]
                copied_until = start + length
                break
    pieces.append(text[copied_until:])
    return "".join(pieces)


class RedactingLogger(logging.LoggerAdapter):
    """A logger adapter that redacts each message and traceback, without changing any logger or handler."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if not self.isEnabledFor(level):
            return
        message = logging.LogRecord(self.name, level, "", 0, msg, args, None).getMessage()
        exception = kwargs.pop("exc_info", None)
        if isinstance(exception, BaseException):
            message += "\n" + "".join(traceback.format_exception(exception))
        elif exception:
            message += "\n" + traceback.format_exc()
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        self.logger.log(level, redact_text(message), **kwargs)


def get_logger(name: str) -> RedactingLogger:
    """Return the logger of the module `name`. All modules of this package log through it."""
    return RedactingLogger(logging.getLogger(name))


def _is_phi_component(text: str, start: int, end: int) -> bool:
    candidate = text[start:end]
    if candidate not in _phi_components or text[end : end + 1].isalnum():
        return False
    if candidate.isalpha() and candidate.islower():
        # A surname such as "long" is also a word of ordinary messages, so it is redacted only within a path.
        return text[start - 1 : start] in _PATH_SEPARATORS or text[end : end + 1] in _PATH_SEPARATORS
    return True


def _split_words(text: str) -> list[str]:
    """Return the runs of letters and of digits in `text`, case-folded and without accents."""
    # Under a locale that is not UTF-8, a path holds its UTF-8 bytes as surrogates.
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return re.findall(r"[^\W\d_]+|\d+", unaccented)
