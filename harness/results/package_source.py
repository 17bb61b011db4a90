"""Where a third party's package can be installed from. The values reach pip, a shell and Markdown."""

import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from harness.api.settings import Config
from harness.utils.files import DISTRIBUTION_NAME

Component = Literal["method", "backbone", "fixed_backbone", "protocol", "benchmark", "dataset"]
"""`backbone` is named by a setting. `fixed_backbone` is named in the method's code, so only the run reveals it."""

_PATH_SEGMENT = r"[A-Za-z0-9_~][A-Za-z0-9_.~-]*"
_PATH = rf"{_PATH_SEGMENT}(/{_PATH_SEGMENT})*"
_URL = rf"https://([a-z0-9][a-z0-9-]*\.)+[a-z]{{2,}}/{_PATH}"
# A normalized PEP 440 version without a local part, which no public index accepts.
_VERSION = r"([0-9]+!)?[0-9]+(\.[0-9]+)*((a|b|rc)[0-9]+)?(\.post[0-9]+)?(\.dev[0-9]+)?"
_PRIVATE_DOMAIN = re.compile(
    r"\.(arpa|corp|home|internal|intranet|invalid|lan|local|localdomain|localhost|private|test)$"
)
PUBLIC_GIT_HOSTS = {"github.com": "tree", "gitlab.com": "-/tree", "codeberg.org": "src/commit", "bitbucket.org": "src"}
"""Each with the path of its page for a commit's files."""


def _check_public_host(url: str) -> str:
    if _PRIVATE_DOMAIN.search(urlsplit(url).netloc):
        raise ValueError("the host is not public")
    return url


class PackageSource(Config):
    """A package on PyPI if it has a `version`, in a git repository if it has a `url`, and otherwise not public."""

    package: str = Field(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$", max_length=200)
    provides: tuple[Component, ...] = Field(min_length=1, max_length=6)
    version: Annotated[str, Field(pattern=f"^{_VERSION}$", max_length=100)] | None = None
    url: Annotated[str, Field(pattern=f"^{_URL}$", max_length=300), AfterValidator(_check_public_host)] | None = None
    commit: Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")] | None = None
    subdirectory: Annotated[str, Field(pattern=f"^{_PATH}$", max_length=200)] | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if bool(self.url) != bool(self.commit) or (self.version if self.url else self.subdirectory):
            raise ValueError("expected either a version, or a url and a commit with an optional subdirectory")
        if self.package == DISTRIBUTION_NAME:
            raise ValueError("the harness is not a third party's package")
        return self

    @property
    def requirement(self) -> str | None:
        """The argument of `pip install`, or `None` if the package has no public source."""
        if self.url:
            fragment = f"#subdirectory={self.subdirectory}" if self.subdirectory else ""
            return f"{self.package} @ git+{self.url}@{self.commit}{fragment}"
        return f"{self.package}=={self.version}" if self.version else None

    @property
    def origin(self) -> str | None:
        """The project's address, which is the same for all of its commits and versions."""
        if self.url:
            repository = self.url.removeprefix("https://").removesuffix(".git")
            return f"{repository}/{self.subdirectory}" if self.subdirectory else repository
        return f"pypi.org/project/{self.package}" if self.version else None

    @property
    def page_url(self) -> str | None:
        """The web page of this commit or version. On an unknown git host, it is the repository's URL."""
        if not self.url:
            return f"https://{self.origin}/{self.version}/" if self.version else None
        if tree_path := PUBLIC_GIT_HOSTS.get(urlsplit(self.url).netloc):
            return "/".join(filter(None, [self.url.removesuffix(".git"), tree_path, self.commit, self.subdirectory]))
        return self.url


def format_origin(sources: Iterable[PackageSource]) -> str | None:
    """The value of `Identity.origin`: the public projects of the method and of the backbones in its settings."""
    origins = {source.origin for source in sources if source.origin and {"method", "backbone"} & set(source.provides)}
    return " + ".join(sorted(origins)) or None


def list_requirements(sources: Iterable[PackageSource]) -> list[str]:
    return [source.requirement for source in sources if source.requirement]


def format_install_command(requirements: Iterable[str]) -> str:
    return shlex.join(["pip", "install", *requirements])


def format_reinstall_command(package: str, requirement: str) -> str:
    """pip keeps an installed package of the same version, even if it is asked for another URL or commit."""
    return f"{shlex.join(['pip', 'uninstall', '--yes', package])} && {format_install_command([requirement])}"
