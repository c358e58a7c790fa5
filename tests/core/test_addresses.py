import pytest

from farside.core.addresses import is_loopback, join_address, split_address
from farside.core.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("node-1.example.test:2222", ("node-1.example.test", 2222)),
        (" grpc://my_host:0/ ", ("my_host", 0)),
        ("localhost : 65535", ("localhost", 65535)),
        ("[::1]:2222", ("::1", 2222)),
        ("GRPC://[fe80::1%eth0]:1", ("fe80::1%eth0", 1)),
    ],
)
def test_addresses_split_and_join(text, parts):
    assert split_address(text) == parts
    assert split_address(join_address(*parts)) == parts


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("localhost", "no port.*'localhost:2222'"),
        ("localhost:", "no port"),
        ("[::1]", r"no port.*'\[::1\]:2222'"),
        ("::1:2222", "without brackets"),
        ("[::1:2222", "not a valid IPv6"),
        (":2222", "no host"),
        ("2222", "no host"),
        ("a:65536", "invalid port"),
        ("a:-1", "invalid port"),
        ("a b:1", "invalid host"),
        ("http://a:1", "scheme"),
        ("a:1,b:2", "as a list"),
        (2222, "not an address"),
    ],
)
def test_bad_addresses_say_what_is_wrong(text, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        split_address(text)


def test_only_what_is_surely_loopback_counts():
    assert all(map(is_loopback, ["LocalHost", "127.0.0.1", "127.8.0.1", "::1", "[::1]", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "192.0.2.1", "127.0.0.1.example.test", "localhost.test", ""]))
