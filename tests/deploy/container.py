"""A plain process under the limits of a Compose service's container, by Linux's namespaces.

It is the image's user, with no capabilities and only the image's variables. The whole machine is
read-only to it, but for the service's volumes and tmpfs. Those lie under `root`, as do the paths in
its variables.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from freshrank.kernels import cache_folders
from tests.deploy import files

DOCKERFILE = (files.DEPLOY / "Dockerfile").read_text()
USER, GROUP = re.search(r"^USER (\d+):(\d+)", DOCKERFILE, re.M).groups()
WORKING_FOLDER = re.findall(r"^WORKDIR (\S+)", DOCKERFILE, re.M)[-1]
VARIABLES = {
    "HOME": re.search(r"--home-dir (\S+)", DOCKERFILE)[1],
    "TMPDIR": "/tmp",
    "USER": "freshrank",  # in place of the image's /etc/passwd
    **dict(one.split("=") for one in " ".join(re.findall(r"^ENV (.*)", DOCKERFILE, re.M)).split()),
}

_OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]
# A mount that another hides cannot be reached, either to remount it or to write to it.
_ALL_READ_ONLY = """
findmnt --raw --noheadings --output TARGET | grep -Ev '^/(dev|proc|sys)(/|$)' | while read -r point
do mount -o remount,bind,ro "$point" 2>/dev/null || true; done
"""


class Container:
    def __init__(self, service, root):
        self.service, self.root = service, root
        for volume in service.get("volumes", []):
            if volume["type"] == "bind":
                self.here(volume["target"]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(volume["source"], self.here(volume["target"]))

    def here(self, path):
        return Path(f"{self.root}{path}")

    def confined(self, command, variables=(), *, compiled=True):
        """The arguments for `subprocess`. With `compiled`, the image's kernels fit this CPU."""
        if subprocess.run([files.tool("unshare"), *_OWN_MOUNTS[1:], "true"]).returncode:
            pytest.skip("DEPLOYMENT NOT CHECKED: this user may not make a user namespace")
        own = {
            name: str(self.here(value)) if value.startswith("/") else value
            for name, value in VARIABLES.items()
        }
        for folder in (WORKING_FOLDER, VARIABLES["HOME"], "/tmp"):
            self.here(folder).mkdir(parents=True, exist_ok=True)
        kernels = Path(own["NUMBA_CACHE_DIR"], "freshrank")
        if compiled and "freshrank compile" in DOCKERFILE and not kernels.exists():
            kernels.parent.mkdir(parents=True)
            kernels.symlink_to(cache_folders._folders()[-1])  # this user's, in place of a build

        script = [_ALL_READ_ONLY] if self.service.get("read_only") else []
        for volume in self.service["volumes"]:
            if volume["type"] == "volume" and not volume.get("read_only"):
                place = shlex.quote(str(self.here(volume["target"])))
                script.append(f"mount --bind {place} {place}; mount -o remount,bind,rw {place}")
        for target in self.service.get("tmpfs", []):
            script.append(f"mount -t tmpfs -o noexec tmpfs {shlex.quote(str(self.here(target)))}")
        script.append(f'exec unshare --user --map-user={USER} --map-group={GROUP} "$@"')
        inherited = {
            name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ
        }
        return {
            "args": [*_OWN_MOUNTS, "sh", "-ec", "\n".join(script), "container", *command],
            "cwd": self.here(WORKING_FOLDER),
            "env": inherited | own | dict(variables),
        }
