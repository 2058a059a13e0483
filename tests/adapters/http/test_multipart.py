"""The multipart parser finds the same fields in a complete body and in a streamed one."""

import pytest

from shadowcap.adapters._http.multipart import (
    MultipartPart,
    MultipartRewriter,
    find_boundaries,
    parse_multipart,
    remove_boundary,
)

BODY = (
    b'--edge\r\nContent-Disposition: form-data; name="user"\r\n\r\nann\r\n'
    b"--edge\r\ncontent-disposition: form-data; name=password\r\n\r\nfirst\r\nsecond\r\n"
    b'--edge\r\nContent-Disposition: form-data; filename="a;b.txt"; name="file"\r\n'
    b"Content-Type: text/csv\r\nDate: 1 May\r\n\r\n\0,1\r\n"
    b"--edge--\r\n"
)


def rewrite_passwords(body, chunk_size):
    rewriter = MultipartRewriter(b"edge", lambda name, value: b"***" if name == "password" else None)
    chunks = [body[start : start + chunk_size] for start in range(0, len(body), chunk_size)]
    rewritten = [rewriter.rewrite_chunk(chunk, is_last=False) for chunk in chunks]
    return b"".join([*rewritten, rewriter.rewrite_chunk(b"", is_last=True)]), rewriter.is_altered


@pytest.mark.parametrize("parameter", ["boundary=edge", 'BOUNDARY="edge"'])
def test_the_boundary_is_found_and_removed(parameter):
    content_type = f"multipart/form-data; {parameter}; charset=utf-8"
    assert find_boundaries(content_type) == [b"edge"]
    assert remove_boundary(content_type) == "multipart/form-data; charset=utf-8"


def test_a_complete_body_is_parsed_into_parts():
    assert parse_multipart(BODY, b"edge") == [
        MultipartPart([("name", "user")], [], None, b"ann"),
        MultipartPart([("name", "password")], [], None, b"first\r\nsecond"),
        MultipartPart([("filename", "a;b.txt"), ("name", "file")], [("date", "1 May")], "text/csv", b"\0,1"),
    ]


def test_a_body_without_a_closing_delimiter_is_not_parsed():
    assert parse_multipart(BODY.removesuffix(b"--edge--\r\n"), b"edge") is None


def test_only_the_field_value_is_rewritten_at_every_chunk_size():
    for chunk_size in range(1, len(BODY) + 1):
        assert rewrite_passwords(BODY, chunk_size) == (BODY.replace(b"first\r\nsecond", b"***"), True)


def test_a_truncated_field_is_rewritten():
    prefix = BODY.partition(b"first")[0]
    assert rewrite_passwords(prefix + b"fir", 7) == (prefix + b"***", True)


def test_a_body_without_the_field_is_unchanged():
    body = BODY.replace(b"password", b"comment")
    assert rewrite_passwords(body, 7) == (body, False)
