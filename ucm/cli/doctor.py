"""`ucm doctor`: which path the bytes take on this machine, and why not a faster one."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from ucm import _native
from ucm.base.cipher import read_cipher
from ucm.base.errors import UCMError
from ucm.base.settings import Settings
from ucm.base.sizes import format_size
from ucm.base.version import VERSION
from ucm.base.workers import Workers
from ucm.cli.options import connect_flag, json_flag, setting_flags, store_folders
from ucm.daemon.protocol.address import parse_address
from ucm.daemon.protocol.finding import find_daemon
from ucm.daemon.protocol.releases import release_of
from ucm.report.terminal import print_json, print_table
from ucm.storage_backends.memory import available_bytes
from ucm.storage_backends.nvme import folder
from ucm.storage_backends.remote import as_visitor, open_remote, reason_of, without_secrets
from ucm.storage_backends.remote.shared_folder import SharedFolder
from ucm.store.disk.disk import check_encryption
from ucm.store.local.budgets import check_memory, check_sizes, disk_shortfalls, nearest_existing

_PACKAGES = ("torch", "numpy", "lmdb", "transformers", "triton")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class Finding(NamedTuple):
    subject: str
    status: str  # ok, slow (it works, but there is a faster path), off or error
    detail: str


@click.command()
@click.argument("folders", nargs=-1, metavar="[FOLDER]...")
@connect_flag
@json_flag
@setting_flags
def doctor(settings: Settings, address: str | None, as_json: bool) -> None:
    """Show which paths are in use here, and why not faster ones. It changes nothing.

    The exit status is 1 if a store with these settings would not open or fit, or if --connect finds no daemon.
    """
    findings = [*_host(settings), *(_folder(path, settings) for path in store_folders(settings))]
    findings += _daemon(settings, address)
    findings += [_remote(url, settings) for url in settings.remote]
    findings += _gpu(settings)
    versions = {"python": platform.python_version(), "ucm-kv": VERSION} | dict(_versions())
    if as_json:
        print_json({"versions": versions, "findings": [finding._asdict() for finding in findings]})
    else:
        click.echo(", ".join(f"{name} {version}" for name, version in versions.items()) + "\n")
        print_table(None, findings)
    sys.exit(any(finding.status == "error" for finding in findings))


def _versions() -> Iterator[tuple[str, str]]:
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            yield package, found.version


def _host(settings: Settings) -> Iterator[Finding]:
    cores = len(os.sched_getaffinity(0))
    yield Finding("host", "ok", f"{cores} cores, {format_size(available_bytes())} of memory available")
    if settings.gpu_size or settings.host_size or settings.disk_size or settings.remote:
        try:
            check_sizes(settings)
            if not find_daemon(settings.disk_path):  # that has taken its memory already
                check_memory(settings)
        except UCMError as error:
            yield Finding("settings", "error", str(error))
    if _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text():
        yield Finding("host memory", "ok", "2 MiB pages")
    else:
        yield Finding("host memory", "slow", "4 KiB pages, because transparent huge pages are off")
    if _native.has_crc_instruction():
        yield Finding("checksums", "ok", "CRC-32C by the processor's instruction")
    else:
        yield Finding("checksums", "slow", "CRC-32C by table, because the processor has no instruction for it")


def _folder(path: Path, settings: Settings) -> Finding:
    subject = f"disk {path}"
    try:
        with folder.explained(path):
            existing = nearest_existing(path)
            is_store = existing == path and folder.identify(path) is not None
            with tempfile.TemporaryFile(dir=existing) as probe:  # it has no name, so it leaves no trace
                direct = folder.allows_direct_io(Path(f"/proc/self/fd/{probe.fileno()}"))
        check_encryption(replace(settings, disk_path=(path,)))
        shortfalls = list(disk_shortfalls(replace(settings, disk_path=store_folders(settings))))
    except UCMError as error:
        return Finding(subject, "error", str(error))
    for shortfall in shortfalls:
        if path in shortfall.folders:
            return Finding(subject, "error", shortfall.reason)
    free_bytes = shutil.disk_usage(existing).free
    detail = f"{folder.describe_io(direct)}; {format_size(free_bytes)} free"
    return Finding(subject, "ok" if direct else "slow", detail + ("" if is_store else "; no store yet"))


def _daemon(settings: Settings, given: str | None) -> Iterator[Finding]:
    """The one that was named, or that holds the folders."""
    from ucm.daemon.client.channel import Caller, is_refusal
    from ucm.daemon.client.contact import FAULTS

    if not (address := given or find_daemon(settings.disk_path) or settings.listen):
        return
    subject = f"daemon {address}"
    try:
        release = release_of(Caller(parse_address("its address", str(address)), settings).hello().version)
    except UCMError as error:
        yield Finding(subject, "error", str(error))
    except FAULTS as error:
        # The settings may be the daemon's own, which hold no token.
        yield Finding(subject, "error" if given else "off", f"{'refused' if is_refusal(error) else 'absent'}: {error}")
    else:
        if release == VERSION:
            yield Finding(subject, "ok", f"it answers, and is UCM {release}")
        else:
            yield Finding(subject, "slow", f"it is UCM {release}, and this is {VERSION}; upgrade the older one")


def _remote(url: str, settings: Settings) -> Finding:
    subject, timeout_s = f"remote {without_secrets(url)}", settings.network_timeout_s
    try:
        read_cipher(settings.encryption_key_file)
        remote = open_remote(as_visitor(url), timeout_s, settings.remote_ttl_s)
    except UCMError as error:
        return Finding(subject, "error", str(error))
    with contextlib.closing(remote):
        asker = Workers("ping", 1)  # a dead mount outlasts any timeout
        try:
            asker.submit(remote.probe).result(timeout_s)
        except Exception as error:
            return Finding(subject, "off", f"skipped, because {reason_of(error) or f'no answer for {timeout_s:g} s'}")
        finally:
            asker.stop(0)
    if remote.why_partly_down:
        return Finding(subject, "slow", remote.why_partly_down)
    if isinstance(remote, SharedFolder) and remote.remembers_misses:
        return Finding(subject, "slow", "lookups open each folder, because NFS is mounted without lookupcache=positive")
    return Finding(subject, "ok", "it answers")


def _gpu(settings: Settings) -> Iterator[Finding]:
    if not importlib.util.find_spec("torch"):  # as in the daemon's image
        yield Finding("GPU", "off", "torch is not installed")
        return
    from ucm.transfer.executors import choice
    from ucm.transfer.executors.gds import Gds

    if reason := choice.why_no_accelerator():
        yield Finding("GPU", "error" if settings.gpu_size else "off", f"CPU threads copy, because {reason}")
        yield Finding("GPUDirect Storage", "off", "it needs a GPU")
        return
    try:
        device = choice.open_device(choice.current_accelerator())
        gds = Gds(device, settings.gds)
    except UCMError as error:
        yield Finding("GPU", "error", str(error))
        return
    yield Finding("GPU", "slow" if device.why_portable else "ok", f"{device.name} {device.describe()}")
    gds.add_folders(store_folders(settings))
    yield Finding("GPUDirect Storage", "ok" if gds.is_all_dma else "slow", f"disk loads go {gds.describe()}")
    gds.close(settings.load_timeout_s)
    device.close(settings.load_timeout_s)
