"""Bash scripts that run inside a worktree, through `WorktreeManager.run_script`.

A path is "unsaved" if the scripts cannot commit its content, so deleting or resetting the worktree would lose it.
"""

# Precedes every other script. If a script fails, the last three lines of its stderr are appended to its stdout.
#
# - `create_commit TREE MESSAGE [SECOND_PARENT]` prints a commit of TREE on top of HEAD, or HEAD if nothing is new.
# - `stage_changes` stages all changes, except nested repositories and untracked files that match `exclude_flags`.
# - `write_snapshot_tree DIRECTORY` prints the tree of a checkout's current files, without modifying its index.
SCRIPT_PRELUDE = """
set -e -o pipefail
export LC_ALL=C
stderr_file=$(mktemp)
exec 3>&1 2>"$stderr_file"
trap '(($?)) && tail -n 3 "$stderr_file" >&3; rm -f "$stderr_file"' EXIT
create_commit() {
    git var GIT_COMMITTER_IDENT >/dev/null ||
        export GIT_{AUTHOR,COMMITTER}_NAME=dsh GIT_{AUTHOR,COMMITTER}_EMAIL=dsh@localhost
    if [ "$1" = "$(git rev-parse 'HEAD^{tree}')" ] && [ -z "$3" ]; then
        git rev-parse HEAD
    else
        git commit-tree -p HEAD ${3:+-p "$3"} -m "$2" "$1"
    fi
}
exclude_flags=(-x .env -x '.env.*' -x '!.env.example' -x '!.env.sample' -x '!.env.template')
stage_changes() {
    git add -u --sparse 2>/dev/null || git add -u
    git ls-files -z -o --exclude-standard "${exclude_flags[@]}" | { grep -zv '/$' || true; } |
        git update-index -z --add --stdin
}
write_snapshot_tree() (
    set -e
    cd "$1"
    index_directory=$(mktemp -d)
    trap 'rm -rf "$index_directory"' EXIT
    cp -p "$(git rev-parse --git-path index)" "$index_directory/index" || true
    export GIT_INDEX_FILE=$index_directory/index
    stage_changes
    git write-tree
)
"""

# Arguments: SOURCE_ROOT [EXCLUDE_FLAG...]
# Checks out the current files of SOURCE_ROOT, including uncommitted changes, and prints the resulting commit.
CHECKOUT_SNAPSHOT_SCRIPT = """
exclude_flags+=("${@:2}")
tree=$(write_snapshot_tree "$1")
git reset -q --hard "$(create_commit "$tree" 'Snapshot of uncommitted changes at worktree creation')"
git rev-parse HEAD
"""

# Arguments: COMMIT
# Checks out COMMIT and prints it.
CHECKOUT_COMMIT_SCRIPT = 'git reset -q --hard "$1"; echo "$1"'

# Arguments: GIT_BRANCH MESSAGE
# Commits all changes to GIT_BRANCH. If HEAD does not contain the tip of GIT_BRANCH, that tip becomes a second parent,
# so that its commits remain reachable.
COMMIT_CHANGES_SCRIPT = """
stage_changes
tree=$(git write-tree)
second_parent=$(git rev-parse -q --verify "refs/heads/$1" || true)
if [ -n "$second_parent" ] && git merge-base --is-ancestor "$second_parent" HEAD; then second_parent=; fi
tip_commit=$(create_commit "$tree" "$2" "$second_parent")
git update-ref "refs/heads/$1" "$tip_commit"
"""

# Arguments: SOURCE_ROOT BASE_COMMIT REF
# Prints three sections that SECTION_SEPARATOR separates: the diff statistics of REF, the files that REF changed, and
# the files that have changed in SOURCE_ROOT. Each is relative to BASE_COMMIT.
DESCRIBE_CHANGES_SCRIPT = """
source_tree=$(write_snapshot_tree "$1")
git diff --shortstat "$2" "$3" --; printf '\\0/\\0'
git diff-tree -r -z --name-only "$2" "$3" --; printf '\\0/\\0'
git diff-tree -r -z --name-only "$2" "$source_tree" --
"""
SECTION_SEPARATOR = "\0/\0"

# Prints the paths whose content is in no commit: nested repositories, non-empty submodules and new `.env` files.
_LIST_UNSAVED_SCRIPT = """
git ls-files -o --exclude-standard
git ls-files -o -i --directory "${exclude_flags[@]}" | grep -v '/$' || true
git ls-files -s -z | { grep -z '^160000' || true; } | while IFS= read -r -d '' entry; do
    [ -z "$(ls -A -- "${entry#*$'\t'}" 2>/dev/null)" ] || echo "${entry#*$'\t'}"
done
"""

# Prints the unsaved paths. If there are none, detaches HEAD, so that the git branch can be checked out elsewhere.
PREPARE_REMOVAL_SCRIPT = f"""
unsaved_paths=$({_LIST_UNSAVED_SCRIPT})
if [ -n "$unsaved_paths" ]; then
    echo "$unsaved_paths"
else
    git update-ref --no-deref HEAD "$(git rev-parse HEAD)"
fi
"""

# Arguments: BASE_COMMIT GIT_BRANCH MESSAGE
# Commits all changes to GIT_BRANCH and, if no path is unsaved, resets the worktree to BASE_COMMIT for the next task.
# Prints three NUL-terminated fields (the tip commit, the unsaved paths, and the original HEAD of any unfinished
# rebase), followed by the raw diff and the patch.
COMMIT_AND_RESET_SCRIPT = f"""
read -r _ admin_directory <.git
# The assume-unchanged and skip-worktree bits would hide a change and leak it to the next task, so rebuild the index.
if git ls-files -v | grep '^[a-zS]' >/dev/null && [ "$(git config --bool core.sparseCheckout)" != true ]; then
    tree=$(git write-tree || echo HEAD)
    rm "$admin_directory/index"
    git read-tree "$tree"
fi
for orig_head_file in "$admin_directory"/rebase-*/orig-head; do
    pre_rebase_commit=
    [ ! -e "$orig_head_file" ] || read -r pre_rebase_commit <"$orig_head_file"
done
stage_changes
tip_commit=$(create_commit "$(git write-tree)" "$3" "$pre_rebase_commit")
unsaved_paths=$({_LIST_UNSAVED_SCRIPT})
[ "$tip_commit" = "$1" ] || git update-ref "refs/heads/$2" "$tip_commit"
if [ -z "$unsaved_paths" ]; then
    for state_path in "$admin_directory"/{{rebase-*,sequencer,BISECT_*}}; do
        [ ! -e "$state_path" ] || rm -rf "$state_path"
    done
    git update-ref --no-deref HEAD "$1"
    git reset -q --hard
    git clean -qffdx
fi
printf '%s\\0' "$tip_commit" "$unsaved_paths" "$pre_rebase_commit"
git diff-tree -r -z --raw -p --binary "$1" "$tip_commit" --
"""
