"""What the local broker runs on: a Java runtime, and Apache's own jars from Maven."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from freshrank.errors import FreshrankError

KAFKA_VERSION = "4.3.1"
_OLDEST_JAVA = 17

_ARTIFACTS = [
    ("org.apache.kafka", "kafka_2.13", KAFKA_VERSION),
    ("org.apache.kafka", "kafka-tools", KAFKA_VERSION),
    # Kafka's jars bring Log4j but not its SLF4J binding, and without that the broker logs nothing.
    ("org.apache.logging.log4j", "log4j-slf4j-impl", "2.25.4"),
]


def jar_folder() -> Path:
    """Where Kafka's jars are cached. The folder exists only once it is complete."""
    return user_cache_path("freshrank") / f"kafka-{KAFKA_VERSION}"


def check_tools() -> None:
    """Raise unless Java is here, and Maven too if the jars are still to be fetched."""
    find_java()
    if not jar_folder().is_dir():
        _find_maven()


def telling_lines(output: str) -> str:
    """A program's first few errors, else its last words, indented to follow a message."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    trouble = re.compile(r"\b(ERROR|FATAL)\b|^(Caused by: )?[\w.$]+(Exception|Error)\b")
    errors = list(dict.fromkeys(filter(trouble.search, lines)))
    return "".join(f"\n  {line[:400]}" for line in errors[:5] or lines[-3:])


def find_java() -> str:
    """The `java` in JAVA_HOME, else the one on the PATH."""
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=Path(home, "bin"))) or shutil.which("java")
    version = None
    if java:  # macOS has a `java` that only says that none is installed
        banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        version = re.search(r'version "(?:1\.)?(\d+)', banner)
    if java and version and int(version[1]) >= _OLDEST_JAVA:
        return str(Path(java).absolute())
    found = f"{java} is Java {version[1]}" if version else "none was found"
    raise FreshrankError(
        f"Kafka needs Java {_OLDEST_JAVA} or newer, and {found}; install it (apt install "
        "default-jre-headless, or brew install openjdk), or point JAVA_HOME at it"
    )


def _find_maven() -> str:
    if maven := shutil.which("mvn"):
        return maven
    raise FreshrankError(
        "Maven is needed once, to fetch Kafka's jars, and there is no mvn on the PATH; "
        "install it (apt install maven, or brew install maven)"
    )


def fetch_jars() -> None:
    """Fill `jar_folder()`, unless that has been done."""
    jars = jar_folder()
    if jars.is_dir():
        return
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
    command = [_find_maven(), "--batch-mode", "--quiet", goal, "-DoutputDirectory=jars"]
    dependencies = "".join(
        f"<dependency><groupId>{group}</groupId><artifactId>{name}</artifactId>"
        f"<version>{version}</version></dependency>"
        for group, name, version in _ARTIFACTS
    )
    try:
        jars.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{jars}.lock"), tempfile.TemporaryDirectory(dir=jars.parent) as scratch:
            if jars.is_dir():  # another process fetched them while we waited
                return
            Path(scratch, "pom.xml").write_text(
                "<project><modelVersion>4.0.0</modelVersion><groupId>freshrank</groupId>"
                "<artifactId>broker</artifactId><version>1</version>"
                f"<dependencies>{dependencies}</dependencies></project>"
            )
            maven = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if maven.returncode:
                raise FreshrankError(
                    f"Maven could not fetch Kafka {KAFKA_VERSION}; check the network and Maven's "
                    f"settings.xml{telling_lines(maven.stdout + maven.stderr)}"
                )
            Path(scratch, "jars").rename(jars)
    except OSError as error:
        raise FreshrankError(
            f"cannot keep Kafka's jars in {jars.parent}: {error.strerror}; "
            "set XDG_CACHE_HOME to a folder that you can write to"
        ) from error
