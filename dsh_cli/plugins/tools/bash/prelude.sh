# Each command's shell sources this file first, through BASH_ENV. Nested shells do not source it.

# A daemon that sets its process title erases the marker variable from its environment, so the marker is also stored
# in the file lock limit, which is inherited and otherwise unused.
ulimit -Sx "$DSH_RLIMIT_MARKER" 2>/dev/null || :

# Test for --exclude-dir first, because BusyBox grep does not support it.
if [[ ${DSH_SKIP_SESSIONS-} ]] && grep -q --exclude-dir=x '' <<<'' 2>/dev/null; then
    grep() { command grep --exclude-dir=.sessions "$@"; }
fi

BASH_ENV=$DSH_USER_BASH_ENV
unset DSH_PRELUDE DSH_RLIMIT_MARKER DSH_SKIP_SESSIONS DSH_USER_BASH_ENV
if [[ -f $BASH_ENV ]]; then . "$BASH_ENV"; else unset BASH_ENV; fi
