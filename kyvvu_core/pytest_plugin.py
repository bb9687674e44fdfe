"""Collects `*.kyvvu.yaml` files, and gives the `kyvvu_client` fixture.

Every pytest run imports this, so the engine loads only once a file or the fixture needs it.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kyvvu_core.trial import SUFFIXES

if TYPE_CHECKING:
    from kyvvu_core.testing import OfflineKyvvu
    from kyvvu_core.trial.suite import Case, Suite


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name.endswith(SUFFIXES):
        return SuiteCollector.from_parent(parent, path=file_path)
    return None


if not hasattr(pytest, "version_tuple"):
    del pytest_collect_file  # Before version 7, pytest ends any run that has a hook of this form.


class SuiteCollector(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from kyvvu_core.trial.suite import Suite
        from kyvvu_core.vocabulary.errors import LoadError

        try:
            suite = Suite(self.path)
        except LoadError as error:
            raise self.CollectError(str(error)) from None
        for case in suite.cases:
            yield PathItem.from_parent(self, name=case.name, suite=suite, case=case)


class PathItem(pytest.Item):
    def __init__(self, *, suite: Suite, case: Case, **options: Any) -> None:
        super().__init__(**options)
        self.suite, self.case = suite, case

    def runtest(self) -> None:
        if failures := self.suite.run(self.case).failures:
            pytest.fail("\n".join(failures), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.suite.document.line(self.case.place) - 1, self.name


@pytest.fixture
def kyvvu_client() -> type[OfflineKyvvu]:
    """Call it with manifests for an offline client, whose `path` holds what was recorded."""
    from kyvvu_core.testing import OfflineKyvvu

    return OfflineKyvvu
