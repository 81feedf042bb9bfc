"""`DriverClients` on a directory tree that stands in for /proc."""

import os
import sys
from pathlib import Path

import pytest

from ramp_study.backends.cuda.settings import DriverClients

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc semantics")


def create_link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


@pytest.fixture
def host_root(tmp_path, monkeypatch):
    """A host, seen by root, on which one process has GPU 1 open twice."""
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    create_link(tmp_path / "proc/self/ns/pid", "pid:[4026531836]")
    for name, target in (("1/fd/0", "/dev/null"), ("20/fd/3", "/dev/nvidia1"), ("20/fd/4", "/dev/nvidia1")):
        create_link(tmp_path / "proc" / name, target)
    return tmp_path


def test_driver_clients_are_counted_and_verifiable_as_root_on_the_host(host_root):
    assert [DriverClients(minor_number, host_root).count_visible() for minor_number in (0, 1)] == [0, 1]
    assert DriverClients(0, host_root).get_unverifiable_reason() is None


def test_driver_clients_are_unverifiable_in_a_private_pid_namespace(host_root):
    create_link(host_root / "proc/self/ns/pid", "pid:[4026532451]")
    assert "container" in DriverClients(0, host_root).get_unverifiable_reason()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (".dockerenv", "", "container"),
        ("run/.containerenv", "", "container"),
        (".singularity.d", "", "container"),
        ("proc/driver/nvidia/params", "GpuInitOnProbe: 1\n", "NVreg_GpuInitOnProbe"),
    ],
)
def test_driver_clients_are_unverifiable_in_a_container_or_with_init_on_probe(host_root, name, content, reason):
    (host_root / name).parent.mkdir(parents=True, exist_ok=True)
    (host_root / name).write_text(content)
    assert reason in DriverClients(0, host_root).get_unverifiable_reason()


def test_driver_clients_are_unverifiable_without_root(host_root, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "only root" in DriverClients(0, host_root).get_unverifiable_reason()


def test_driver_clients_are_unverifiable_with_an_unreadable_process(host_root, monkeypatch):
    def raise_permission_error(_directory):
        raise PermissionError

    monkeypatch.setattr(Path, "iterdir", raise_permission_error)
    assert "every process" in DriverClients(0, host_root).get_unverifiable_reason()
