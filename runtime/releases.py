"""Fetching one of llama.cpp's own release archives, with that tag's headers and converter."""

import json
import os
import platform
import re
import sys
import tarfile
from collections.abc import Mapping
from typing import Any

import httpx2

from ..core.digests import hash_file
from ..core.errors import AccessError, UsageError
from ..core.files import scratch_folder, write_file
from ..formats.runtime_names import PINNED_TAG, TAG
from .archives import PINNED_TREE, download, download_pinned_source, http_client, unpack
from .install import SOURCE_FOLDER, Runtime, added_folder, find_runtime

API, API_VARIABLE = "https://api.github.com", "GGUFPRESS_GITHUB_API"
RELEASES = "/repos/ggml-org/llama.cpp/releases"
LATEST = "latest"
# A version's release has no archives. This file in it names the build that it was cut from.
BUILD_OF_VERSION = "nightly-tag.txt"
SYSTEMS = {"linux": "ubuntu", "darwin": "macos"}
MACHINES = {"x86_64": "x64", "aarch64": "arm64"}
WANTED_SOURCE = re.compile(r"(include|ggml/include|tools/mtmd|conversion|gguf-py)/.*|convert_\w+\.py|LICENSE")
# GitHub would vouch for whatever replaced an archive, so those of the pin's release are held to these.
RECORDED_SHA256 = {
    f"llama-{PINNED_TAG}-bin-{platform}.tar.gz": sha256
    for platform, sha256 in (
        ("ubuntu-x64", "17b242259181d5b1b1f7719aba27929700a8b0dab39bfaef1b971a992b397b38"),
        ("ubuntu-arm64", "b4a8d17e16a1b42f6a1395dc5cd6967ec0d98005eb3be85b7eb893b082306ed4"),
        ("macos-x64", "34c19771545479a783d3b68c446383ab703033890c052d3ff0b860a5c9f59e56"),
        ("macos-arm64", "264fd872de61679c45ad57e1e21c2a2a54e29b35734ecf3d50f24166447ab8d2"),
    )
}
# Beside an added runtime: the SHA-256 of each archive that it was unpacked from.
ARCHIVES = "archives.json"

Release = Mapping[str, Any]


class WrongArchiveError(AccessError):
    """It is not the one that was released."""


def has_recorded_hash(tag: str) -> bool:
    """For this kind of machine."""
    return _archive_name({"tag_name": tag}) in RECORDED_SHA256


def add_runtime(tag: str) -> tuple[str, Runtime]:
    """The build's tag, which --runtime takes, and the runtime. One that is here already is kept."""
    if tag != LATEST and not TAG.fullmatch(tag):
        raise UsageError(
            f"{tag} is not a tag of llama.cpp.", "Name one such as b9222 or v1.0.0, or `latest`."
        )
    if not added_folder(tag).is_dir():
        try:
            with http_client() as client:
                release = _find_release(client, tag)
                tag = release["tag_name"]
                if not added_folder(tag).is_dir():
                    _install(client, release)
        except (httpx2.HTTPError, ValueError, KeyError, tarfile.TarError) as error:
            advice = "Check the tag and the network. If GitHub limits your requests, set GITHUB_TOKEN."
            cause = str(error).partition("\n")[0]
            raise AccessError(f"llama.cpp {tag} could not be fetched: {cause}", advice) from None
    return tag, find_runtime(str(added_folder(tag)))


def _find_release(client: httpx2.Client, tag: str) -> Release:
    # Builds are marked as pre-releases, which GitHub's own `latest` passes over.
    releases: list[Release] = (
        _ask(client, RELEASES) if tag == LATEST else [_ask(client, f"{RELEASES}/tags/{tag}")]
    )
    for release in releases:
        if TAG.fullmatch(release["tag_name"]) and _asset(release, _archive_name(release)):
            return release
    if tag.startswith("v") and (pointer := _asset(releases[0], BUILD_OF_VERSION)):
        build = client.get(pointer["browser_download_url"]).raise_for_status().text.strip()
        if re.fullmatch(r"b\d+", build):
            return _find_release(client, build)
    raise UsageError(
        f"llama.cpp {tag} has no .tar.gz archive for {sys.platform} on {platform.machine()}.",
        "Choose a newer tag, or build it and name the folder with --runtime.",
    )


def _ask(client: httpx2.Client, path: str) -> Any:
    api = os.environ.get(API_VARIABLE, API)
    token = os.environ.get("GITHUB_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token and api == API else {}
    return client.get(api + path, headers=headers).raise_for_status().json()


def _archive_name(release: Release) -> str:
    machine = MACHINES.get(platform.machine(), platform.machine())
    return f"llama-{release['tag_name']}-bin-{SYSTEMS.get(sys.platform)}-{machine}.tar.gz"


def _asset(release: Release, name: str) -> Mapping[str, Any] | None:
    return next((asset for asset in release["assets"] if asset["name"] == name), None)


def _install(client: httpx2.Client, release: Release) -> None:
    """The folder appears whole, or not at all."""
    name = _archive_name(release)
    target = added_folder(release["tag_name"])
    asset = _asset(release, name) or {}
    with scratch_folder(target.parent) as scratch:
        archive = download(client, asset["browser_download_url"], scratch / name)
        digest = f"sha256:{hash_file(archive)}"
        expected, voucher = asset.get("digest"), "its release gives"
        if name in RECORDED_SHA256:
            expected, voucher = f"sha256:{RECORDED_SHA256[name]}", "ggufpress has recorded"
        if digest != expected:
            raise WrongArchiveError(
                f"{name} has {digest}, and {voucher} {expected or 'no digest'}.",
                "Nothing was installed. Try again, or choose another tag.",
            )
        unpack(archive, scratch / "runtime", lambda _: True)
        if release["tag_name"] == PINNED_TAG:
            source = download_pinned_source(scratch)
            unpack(source, scratch / "runtime" / SOURCE_FOLDER, WANTED_SOURCE.fullmatch, within=PINNED_TREE)
        else:
            source = download(client, release["tarball_url"], scratch / "source.tar.gz")
            unpack(source, scratch / "runtime" / SOURCE_FOLDER, WANTED_SOURCE.fullmatch)
        find_runtime(str(scratch / "runtime"))
        hashes = {path.name: hash_file(path) for path in (archive, source)}
        write_file(scratch / "runtime" / ARCHIVES, json.dumps(hashes, indent=1).encode())
        (scratch / "runtime").rename(target)
