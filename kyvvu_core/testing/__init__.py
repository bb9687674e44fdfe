"""What users test with: an offline client, and the conformance suite for integrations."""

from kyvvu_core.testing.offline import OfflineKyvvu, RecordedPath, RecordedStep

__all__ = ["OfflineKyvvu", "RecordedPath", "RecordedStep"]
