import pytest

from shoal._errors import RequestError
from shoal.cli import flags
from shoal.options import ComputeOptions


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1.2GB", 1_200_000_000),
        (" 800 mb ", 800_000_000),
        ("8G", 8 * 10**9),
        ("8Gb", 8 * 10**9),
        ("16GiB", 16 << 30),
        ("512Mi", 512 << 20),
        ("2000000", 2_000_000),
    ],
)
def test_a_size_is_read_in_decimal_or_binary_units(text, size):
    assert ComputeOptions(memory=text).memory == size


@pytest.mark.parametrize("text", ["", "8", "GB", "-1GB", "1,5GB", "8GB 512MB", "8 gigs", "1e9"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(RequestError, match="give a size with its unit"):
        ComputeOptions(memory=text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["café", "Où?\r\n", "£5\n"])
def test_a_flags_short_file_is_read_in_each_encoding(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert flags.text_or_file("template", str(tmp_path / "a.txt")) == text


def test_a_bad_byte_in_a_flags_file_is_named(tmp_path):
    (tmp_path / "a.txt").write_bytes("éé".encode() + b"\xff")
    with pytest.raises(RequestError, match="at byte 4"):
        flags.text_or_file("template", str(tmp_path / "a.txt"))
