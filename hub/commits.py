"""Sending a release so that it appears at once, even if it has more files than one commit should."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from ..core.errors import AccessError
from .client import hub_api
from .files import HubFiles, open_repository

# The Hub advises under 100, and gives up on a commit after 60 seconds.
FILES_A_COMMIT = 75

Operation = CommitOperationAdd | CommitOperationDelete


def send(
    parent: HubFiles, operations: Sequence[Operation], message: str, *, as_pull_request: bool
) -> tuple[str, str]:
    """The commit that holds the release, and the address of that or of its pull request."""
    if len(operations) > FILES_A_COMMIT:
        return _in_parts(parent, operations, message, is_merged=not as_pull_request)
    made = hub_api().create_commit(
        parent.label,
        operations,
        commit_message=message,
        parent_commit=parent.commit,
        create_pr=as_pull_request,
    )
    return made.oid, made.pr_url or made.commit_url


def _in_parts(
    parent: HubFiles, operations: Sequence[Operation], message: str, *, is_merged: bool
) -> tuple[str, str]:
    """The parts gather in a pull request, which gets the release's title only when it is whole."""
    api, repo = hub_api(), parent.label
    # The client refuses to commit an operation twice, and all of this may be tried again.
    first, *others = (
        list(map(copy, operations[start : start + FILES_A_COMMIT]))
        for start in range(0, len(operations), FILES_A_COMMIT)
    )
    title = f"Incomplete, do not merge: {message}"
    opened = last = api.create_commit(
        repo, first, commit_message=title, parent_commit=parent.commit, create_pr=True
    )
    assert opened.pr_num and opened.pr_url
    try:
        for part in others:
            last = api.create_commit(repo, part, commit_message=message, revision=opened.pr_revision)
        # A merge cannot name its parent.
        if open_repository(repo).commit != parent.commit:
            raise AccessError(
                f"The branch of {repo} moved during this run, so nothing was committed.",
                "Run the command again: it starts from the new commit, and sends only what is missing.",
            )
        api.rename_discussion(repo, opened.pr_num, message)
    except BaseException:
        with suppress(httpx2.HTTPError):
            api.change_discussion_status(repo, opened.pr_num, "closed")
        raise
    if not is_merged:
        return last.oid, opened.pr_url
    api.merge_pull_request(repo, opened.pr_num)
    merged = open_repository(repo).commit
    return merged, f"{api.endpoint}/{repo}/commit/{merged}"
