"""Build k8s/Dockerfile with no registry and no daemon, and run an image's file system as a pod would."""

import ast
import json
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

PROGRAMS = ("buildah", "bwrap", "mmdebstrap")
ROOT = Path(__file__).parents[3]
POD_USER = 1000


def run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr
    return process.stdout.strip()


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict

    def wrap_command(self, *command, volume, user=POD_USER):
        """Return a command line that runs `command`, which may start with NAME=VALUE, in the image.

        Only /mnt (`volume`) and a new /tmp and /dev/shm are writable.
        """
        return [
            *("bwrap", "--unshare-pid", "--die-with-parent", "--ro-bind", self.root, "/", "--proc", "/proc"),
            *("--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm", "--ro-bind", "/sys", "/sys"),
            *("--ro-bind", "/etc/hosts", "/etc/hosts", "--perms", "1777", "--tmpfs", "/tmp"),
            *("--bind", volume, "/mnt"),
            *("--chdir", self.config["WorkingDir"], "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs"),
            *("env", "--ignore-environment", *self.config["Env"], *command),
        ]


class ImageBuilder:
    """Keeps its images in `directory`, which `close` removes."""

    def __init__(self, directory):
        self.directory = directory
        self.buildah = ["buildah", f"--root={directory}/storage", f"--runroot={directory}/state"]

    def build_base(self):
        """Build a substitute for python:3.11-slim: the host's Debian release, with `python` and `pip` in /usr/local."""
        container = run_command(*self.buildah, "from", "scratch")
        archive, apt_config = self.directory / "base.tar", self.directory / "apt.conf"
        apt_config.write_text(run_command("apt-config", "dump", "Acquire") + "\n")
        patterns = ("sources.list", "sources.list.d/*.list", "sources.list.d/*.sources")
        host_files = "etc/hostname etc/resolv.conf etc/apt/sources.list* etc/apt/apt.conf.d/99mmdebstrap"
        run_command(
            *("mmdebstrap", "--variant=apt", "--include=python3-venv", f"--aptopt={apt_config}"),
            '--customize-hook=chroot "$1" python3 -m venv /usr/local',
            f'--customize-hook=cd "$1" && rm -rf {host_files} && touch etc/hosts && mkdir -p etc/xdg',
            *(platform.freedesktop_os_release()["VERSION_CODENAME"], archive),
            *(path for pattern in patterns for path in Path("/etc/apt").glob(pattern)),
        )
        run_command(*self.buildah, "add", container, archive, "/")
        run_command(*self.buildah, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
        run_command(*self.buildah, "commit", "--rm", container, "localhost/base")

    def build_target(self, target):
        run_command(
            *(*self.buildah, "bud", "--isolation=chroot", "--pull-never", "--build-arg=BASE_IMAGE=localhost/base"),
            *self._mount_package_settings(),
            *(f"--file={ROOT}/k8s/Dockerfile", f"--target={target}", f"--tag=localhost/{target}", ROOT),
        )
        container = run_command(*self.buildah, "from", "--pull-never", f"localhost/{target}")
        config = json.loads(run_command(*self.buildah, "inspect", container))["OCIv1"]["config"]
        return Image(Path(run_command(*self.buildah, "mount", container)), config)

    def close(self):
        run_command(*self.buildah, "rm", "--all")
        for mount_point in self.directory.glob("storage/*"):  # the overlay driver mounts its directory on itself
            subprocess.run(["umount", mount_point], capture_output=True)
        shutil.rmtree(self.directory)

    def _mount_package_settings(self):
        """Return options that mount the host's apt and pip settings in the build, outside the image's layers."""
        # buildah leaves new mount points in the image, so nest them in volumes over directories that it has already.
        pip_directory = self.directory / "pip"
        (pip_directory / "pip").mkdir(parents=True, exist_ok=True)
        volumes, settings = {"/etc/apt": "/etc/apt", pip_directory: "/etc/xdg"}, {}
        for line in run_command(sys.executable, "-m", "pip", "config", "list").splitlines():
            key, _, value = line.partition("=")
            section, name = key.split(".", 1)
            if section == ":env:" or name not in settings:
                settings[name] = ast.literal_eval(value).split()

        def mount_if_local(value):
            path = Path(urlsplit(value).path)
            if urlsplit(value).scheme not in ("", "file") or not (path.is_absolute() and path.exists()):
                return value
            source = path.parent if path.name == "simple" else path  # an index links to its sibling directories
            volumes[source] = f"/etc/xdg{source}"
            mount_point = pip_directory / source.relative_to("/")
            (mount_point if source.is_dir() else mount_point.parent).mkdir(parents=True, exist_ok=True)
            mount_point.touch()
            return value.replace(str(path), f"/etc/xdg{path}")

        lines = [f"{name} = {' '.join(map(mount_if_local, values))}" for name, values in settings.items()]
        (pip_directory / "pip/pip.conf").write_text("\n".join(["[global]", *lines]))
        return [f"--volume={source}:{target}:ro" for source, target in volumes.items()]
