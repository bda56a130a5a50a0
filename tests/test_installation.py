"""An installed dsh, outside the checkout. `pytest -m installers` runs the cases that download its dependencies."""

import getpass
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support.harness import DONE_REPLY, call_bash
from tests.support.paths import REPOSITORY_ROOT

PROJECT_VERSION = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
COMPLETION_SCRIPT = """
eval "$({variable}=source_bash {program})"
COMP_WORDS=({program} {arguments}) COMP_CWORD={word_index}
$(complete -p {program} | cut -d' ' -f5) {program}; echo $COMPREPLY
"""


def run_command(*argv, **options):
    """Run `argv`, assert that it exits with code 0, and return its stdout."""
    result = subprocess.run([*map(str, argv)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_wheel(output_directory):
    run_command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory, cwd=REPOSITORY_ROOT)
    return next(output_directory.glob("*.whl"))


def assert_installation_works(harness, bin_directory):
    harness.env["PATH"] = f"{bin_directory}:{os.defpath}"
    run_options = {"cwd": harness.cwd, "env": harness.env, "stdin": subprocess.DEVNULL}
    assert run_command("dsh", "--version", **run_options) == f"dsh {PROJECT_VERSION}\n"

    script = COMPLETION_SCRIPT.format(variable="_DSH_COMPLETE", program="dsh", arguments="ba", word_index=1)
    assert run_command("bash", "-c", script, **run_options) == "batch\n"
    script = COMPLETION_SCRIPT.format(
        variable="_DSH_CLI_COMPLETE", program="dsh-cli", arguments="run --che", word_index=2
    )
    assert run_command("bash", "-c", script, **run_options) == "--check\n"

    harness.server.set_replies(call_bash("echo $((6 * 7))"), DONE_REPLY)
    assert run_command("dsh", "run", "--persona", "minimal", "Go.", **run_options) == "Done.\n"
    assert harness.tool_results == ["42"]

    arguments_by_extra = {"acp": ["acp"], "cluster": ["batch", "in", "-o", "out", "--scheduler", "x"]}
    for extra, arguments in arguments_by_extra.items():
        result = subprocess.run(["dsh", *arguments], capture_output=True, text=True, **run_options)
        assert result.returncode == 2
        assert f"pip install '.[{extra}]'" in result.stderr


def test_wheel_works_outside_the_checkout(harness):
    venv_directory = harness.root / "venv"
    run_command(sys.executable, "-m", "venv", "--without-pip", venv_directory)
    wheel_path = build_wheel(harness.root)
    run_command(
        sys.executable, "-m", "uv", "pip", "install", "--offline", "--no-deps", "-p", venv_directory, wheel_path
    )
    # Link the dependencies of the test environment instead of downloading them. Omit dsh and its optional extras.
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    for package_path in Path(sysconfig.get_path("purelib")).iterdir():
        if package_path.suffix != ".pth" and not package_path.name.startswith(("dsh_cli", "acp", "distributed")):
            (site_packages / package_path.name).symlink_to(package_path)
    assert_installation_works(harness, venv_directory / "bin")


@pytest.mark.installers
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "pipx", "uv"])
def test_installer_produces_a_working_installation(harness, installer, source):
    requirement = build_wheel(harness.root) if source == "wheel" else f"git+{REPOSITORY_ROOT.as_uri()}"
    install_directory = harness.root / "installed"
    bin_directory = install_directory / "bin"
    environment = os.environ | {
        "HOME": str(Path(f"~{getpass.getuser()}").expanduser()),
        "PIPX_HOME": install_directory,
        "UV_TOOL_DIR": install_directory / "tools",
        "PIPX_BIN_DIR": bin_directory,
        "UV_TOOL_BIN_DIR": bin_directory,
    }
    if installer == "pip":
        run_command(sys.executable, "-m", "venv", install_directory)
    install_commands = {
        "pip": [bin_directory / "pip", "install"],
        "pipx": [sys.executable, "-m", "pipx", "install", "--python", sys.executable],
        "uv": [sys.executable, "-m", "uv", "tool", "install", "--python", sys.executable],
    }
    run_command(*install_commands[installer], requirement, env=environment, cwd=harness.root)
    assert_installation_works(harness, bin_directory)
