"""Implements `dsh config` and `dsh doctor`."""

from dsh_cli.frontend.exit_codes import EXIT_CODES, print_stderr, print_stdout
from dsh_cli.frontend.listing import get_launch_notices
from dsh_cli.frontend.options import CliOptions
from dsh_cli.util.text import escape_control_chars


def show_configuration(options: CliOptions) -> None:
    """Print the effective configuration to stdout, and the start-up notices to stderr."""
    dsh = options.create_dsh()
    print_stdout(escape_control_chars(dsh.configuration()))
    for notice in get_launch_notices(dsh):
        print_stderr(notice)


async def run_doctor(options: CliOptions) -> int:
    """Run the setup checks, print one row per finding, and return the exit code."""
    async with options.create_dsh() as dsh:
        findings = await dsh.check(persona=options.persona, model=options.model, base_url=options.base_url)
        for notice in get_launch_notices(dsh):
            print_stderr(notice)
    subject_width = max((len(finding.subject) for finding in findings), default=0)
    rows = []
    for finding in findings:
        status = "ok" if finding.ok else "FAIL"
        rows.append(f"{status:<4}  {finding.subject:<{subject_width}}  {finding.text}")
    print_stdout(escape_control_chars("\n".join(rows)))
    if all(finding.ok for finding in findings):
        return EXIT_CODES["done"]
    return EXIT_CODES["failed"]
