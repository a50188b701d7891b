"""Durations and sizes as people write them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamless.config.quantities import parse_duration, parse_size, show_duration, show_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("15 min", 900),
        ("1h30m", 5400),
        ("1H 30M", 5400),
        (" 1.5 Hours ", 5400),
        ("2\N{NO-BREAK SPACE}days", 172800),
        ("250ms", 0.25),
        ("0", 0),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("512M", 512 << 20), ("512m", 512 << 20), ("2 GiB", 2 << 30), ("1.5Gi", 3 << 29), ("2 MB", 2_000_000), ("9 B", 9)],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize(
    ("parse", "text", "words"),
    [
        (parse_duration, "90", "has no unit"),
        (parse_duration, "1M", "minutes or months"),
        (parse_duration, "1,5h", "decimals or thousands"),
        (parse_duration, "-5s", "negative"),
        (parse_duration, "1:30", "not a duration"),
        (parse_duration, "1h30", "not a duration"),
        (parse_duration, "5s5s", "not a duration"),
        (parse_duration, "1 month", "not a duration"),
        (parse_duration, "", "not a duration"),
        (parse_duration, "9999 weeks", "longer than a year"),
        (parse_size, "512", "has no unit"),
        (parse_size, "512 Mb", 'bits or bytes; write "512 MiB"'),
        (parse_size, "1,024 M", "decimals or thousands"),
        (parse_size, "1.024 M", "decimals or thousands"),
        (parse_size, "50%", "not a size"),
    ],
)
def test_what_is_ambiguous_is_refused(parse, text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        parse(text)


@given(st.integers(0, 10**10))
def test_what_is_shown_reads_back(number):
    assert parse_duration(show_duration(number / 1000)) == number / 1000
    assert parse_size(show_size(number)) == number
