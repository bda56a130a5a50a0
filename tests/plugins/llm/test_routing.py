"""Selection of the server, API key and proxy for model requests."""

import select
import socket
import socketserver
import threading

import pytest

from dsh_cli.config.environment import LayeredEnvironment
from dsh_cli.config.proxies import resolve_proxy_url
from dsh_cli.core.errors import UsageError
from tests.support.fake_model_server import FakeModelServer

SOCKS_NO_AUTHENTICATION = b"\5\0"
SOCKS_CONNECT_SUCCEEDED = b"\5\0\0\1" + bytes(6)


def get_authorization_headers(server):
    return [request.headers.get("authorization") for request in server.requests]


def relay_until_closed(client_socket, server_socket):
    """Copy data in both directions until either socket reaches end of file."""
    while True:
        readable_sockets, _, _ = select.select([client_socket, server_socket], [], [])
        source = readable_sockets[0]
        data = source.recv(65_536)
        if not data:
            return
        destination = server_socket if source is client_socket else client_socket
        destination.sendall(data)


def test_each_api_key_is_sent_only_to_its_own_server(harness, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-for-openai")
    with FakeModelServer() as other_server:
        harness.run_turn(base_url=other_server.url)
        harness.env["DSH_API_KEY"] = "sk-for-other"
        harness.run_turn(resume=True)
        harness.run_turn()
    assert get_authorization_headers(other_server) == [None, "Bearer sk-for-other"]
    assert get_authorization_headers(harness.server) == ["Bearer sk-for-deepseek"]
    for request in other_server.requests + harness.requests:
        assert "for-openai" not in str(request.headers)
    for log_path in harness.list_session_logs():
        assert "sk-for" not in log_path.read_text()


def test_configured_server_receives_only_the_configured_api_key(harness):
    del harness.env["DEEPSEEK_BASE_URL"]
    harness.configure_entry("llm-deepseek", baseURL=harness.server.url)
    harness.run_successful_turn()
    harness.configure_entry("llm-deepseek", apiKey="sk-configured")
    harness.run_successful_turn()
    assert get_authorization_headers(harness.server) == [None, "Bearer sk-configured"]


def test_session_log_cannot_select_a_server_that_the_user_never_specified(harness):
    harness.run_successful_turn(base_url=harness.server.url)
    log_path = harness.list_session_logs()[0]
    log_path.write_text(log_path.read_text().replace(harness.server.url, f"{harness.server.url}/other"))
    with pytest.raises(UsageError, match="--base-url"):
        harness.run_turn(resume=True)


@pytest.mark.parametrize(
    "url_template",
    ["127.0.0.1:{port}", "ftp://127.0.0.1:{port}", "http://127.0.0.1:invalid", "http://me:hunter2@127.0.0.1:{port}"],
)
def test_invalid_base_url_is_rejected_without_showing_its_password(harness, url_template):
    with pytest.raises(UsageError, match="base URL") as exception_info:
        harness.run_turn(base_url=url_template.format(port=harness.server.server_port))
    assert "hunter2" not in str(exception_info.value)
    assert not harness.requests


@pytest.mark.parametrize(
    ("variables", "expected_proxy_url"),
    [
        ({"HTTPS_PROXY": "p:1", "HTTP_PROXY": "q:1"}, "http://p:1"),
        ({"https_proxy": "http://p:1", "HTTPS_PROXY": "http://q:1"}, "http://p:1"),
        ({"all_proxy": "socks://p:1"}, "socks5://p:1"),
        ({"ALL_PROXY": "socks5h://u:pw@p:1", "NO_PROXY": "ple.invalid,10.0.0.0/8,::1"}, "socks5h://u:pw@p:1"),
        ({"ALL_PROXY": "p:1", "no_proxy": "localhost, .example.invalid"}, None),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "*"}, None),
    ],
)
def test_proxy_url_is_resolved_from_environment_variables(harness, variables, expected_proxy_url):
    environment = LayeredEnvironment(harness.cwd, variables)
    assert resolve_proxy_url("https://api.example.invalid/v1", environment) == expected_proxy_url


def test_requests_use_the_http_proxy_unless_no_proxy_matches(harness):
    with FakeModelServer() as proxy:
        harness.env["http_proxy"] = proxy.url.removesuffix("/v1")
        harness.run_turn()
        harness.env["NO_PROXY"] = "127.0.0.0/8"
        harness.run_turn()
    assert [request.path for request in proxy.requests] == [f"{harness.server.url}/chat/completions"]
    assert len(harness.requests) == 1


def test_requests_use_the_socks_proxy(harness):
    requested_ports = []

    class SocksHandler(socketserver.BaseRequestHandler):
        def handle(self):
            client_socket = self.request
            client_socket.recv(16)  # Discard the list of authentication methods.
            client_socket.sendall(SOCKS_NO_AUTHENTICATION)
            connect_request = client_socket.recv(64)
            requested_ports.append(int.from_bytes(connect_request[-2:]))
            with socket.create_connection(harness.server.server_address) as server_socket:
                client_socket.sendall(SOCKS_CONNECT_SUCCEEDED)
                relay_until_closed(client_socket, server_socket)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SocksHandler) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        harness.env["ALL_PROXY"] = f"socks://127.0.0.1:{proxy.server_address[1]}"
        harness.run_successful_turn()
    assert requested_ports == [harness.server.server_port]
