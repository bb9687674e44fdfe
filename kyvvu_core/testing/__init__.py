"""What users test with: an offline client, and the conformance suite for integrations."""

from kyvvu_core.testing.integrations import IntegrationSuite, Script
from kyvvu_core.testing.offline import OfflineKyvvu, RecordedPath, RecordedStep

__all__ = ["IntegrationSuite", "OfflineKyvvu", "RecordedPath", "RecordedStep", "Script"]
