"""The paths of credentials, and of sockets through which a command could start a process outside the sandbox."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from dsh_cli.util.paths import get_user_config_directory, get_user_state_directory

_HOME_CREDENTIAL_PATHS = (
    *(".ssh", ".gnupg", ".netrc", ".git-credentials", ".config/git/credentials", ".password-store", ".pgpass"),
    *(".aws", ".azure", ".config/gcloud", ".kube", ".oci", ".config/doctl", ".config/rclone", ".config/dask"),
    *(".vault-token", ".s3cfg"),
    *(".terraform.d/credentials.tfrc.json", ".config/sops", ".config/op", ".config/gh", ".config/glab-cli", ".my.cnf"),
    *(".docker", ".config/containers/auth.json", ".config/helm/registry", ".pypirc", ".config/pypoetry/auth.toml"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".config/composer/auth.json"),
    *(".m2/settings-security.xml", ".gradle/gradle.properties", ".local/share/uv/credentials"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".local/share/keyrings", "Library/Keychains"),
    *(".dsh", ".codex/auth.json", ".claude/.credentials.json", ".local/share/opencode/auth.json"),
    ".pi/agent/auth.json",
    *(".mozilla", ".config/google-chrome", ".config/chromium", ".Xauthority", ".claude.json"),
    *(".bash_history", ".zsh_history", ".local/share/fish/fish_history"),
)
# Files in the home directory that tools need, each with the pattern that is removed from its redacted copy.
CREDENTIAL_PATTERNS_BY_FILE = {
    ".npmrc": re.compile(rb"(?mi)^.*(?:_auth|_password|://[^/\s]*@).*\n?"),
    ".yarnrc.yml": re.compile(rb"(?m)^.*npmAuth(?:Token|Ident).*\n?"),
    ".m2/settings.xml": re.compile(rb"(?s)<(password|passphrase)>.*?</\1>"),
}
STARTUP_FILES = (
    *(".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".zshrc", ".zshenv"),
    *(".zprofile", ".zlogin", ".gitconfig", ".xprofile", ".vimrc", ".tmux.conf"),
)
_CREDENTIAL_PATH_VARIABLES = (
    *("AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS", "KUBECONFIG", "DOCKER_CONFIG", "GNUPGHOME"),
    *("GH_CONFIG_DIR", "NETRC"),
)
_SOCKET_PATH_TEMPLATES = (
    *("/run/docker.sock", "/var/run/docker.sock", "/run/docker", "/run/containerd", "/run/podman", "/run/crio"),
    *("/run/dbus", "/run/systemd/private", "/run/snapd.socket", "/run/libvirt", "/run/screen", "/run/user/{uid}"),
    *("/var/lib/incus/unix.socket", "/var/snap/lxd/common/lxd/unix.socket", "/run/WSL", "/tmp/.X11-unix"),
    *("/tmp/tmux-{uid}", "{TMUX_TMPDIR}/tmux-{uid}", "/tmp/emacs{uid}", "/tmp/zellij-{uid}"),
    *("{HOME}/.screen", "{HOME}/.colima", "{HOME}/.orbstack/run", "{HOME}/.cache/git/credential"),
)
SOCKET_CLIENTS = {
    *("docker", "docker-compose", "podman", "nerdctl", "ctr", "lxc", "incus", "virsh", "snap", "tmux", "screen"),
    *("zellij", "emacsclient", "systemctl", "systemd-run", "busctl", "dbus-send", "gdbus", "flatpak-spawn"),
}
_SOCKET_VARIABLES = (
    *("TMUX", "DOCKER_HOST", "CONTAINER_HOST", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "SSH_AUTH_SOCK", "NVIM"),
    *("VSCODE_IPC_HOOK_CLI", "VSCODE_GIT_IPC_HANDLE", "KITTY_LISTEN_ON", "WEZTERM_UNIX_SOCKET", "SCREENDIR"),
)


def list_credential_paths(variables: Mapping[str, str]) -> list[Path]:
    """Return the known credential paths, and the absolute ones that the environment `variables` specify."""
    paths = [*map(Path.home().joinpath, _HOME_CREDENTIAL_PATHS)]
    for variable in _CREDENTIAL_PATH_VARIABLES:
        paths += [Path(entry) for entry in variables.get(variable, "").split(":") if entry.startswith("/")]
    return [*paths, get_user_config_directory() / ".env", get_user_state_directory()]


def list_socket_paths(variables: Mapping[str, str]) -> list[Path]:
    """Return the known sockets and socket directories, and those that the environment `variables` specify."""
    template_values = {"uid": os.getuid(), "HOME": Path.home(), "TMUX_TMPDIR": variables.get("TMUX_TMPDIR") or "/tmp"}
    paths = [Path(template.format(**template_values)) for template in _SOCKET_PATH_TEMPLATES]
    for variable in _SOCKET_VARIABLES:
        if path := _parse_socket_path(variables.get(variable, "")):
            paths.append(path)
    return paths


def is_socket_reference(variable: str, value: str, socket_paths: Collection[Path]) -> bool:
    """Return whether `variable` is a known socket variable whose `value` refers to one of `socket_paths`."""
    if variable not in _SOCKET_VARIABLES:
        return False
    path = _parse_socket_path(value)
    return path is not None and path.resolve() in socket_paths


def _parse_socket_path(address: str) -> Path | None:
    """Return the path in an `address` such as `/path,1,0`, `unix:///path` or `unix:path=/path`."""
    match = re.search(r"(?:^|unix:(?://|path=)?)(/[^,;]+)", address)
    return Path(match[1]) if match else None
