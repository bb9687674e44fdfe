"""The conformance suite for integrations, as far as a proxy can see what it checks."""

import mcp_support

from kyvvu_core.testing import IntegrationSuite


class TestMcp(IntegrationSuite):
    run_agent = staticmethod(mcp_support.run_agent)

    # These are about the user's words, the host's model and its answer, which never pass here.
    test_a_blocked_answer_is_withheld = None
    test_a_blocked_answer_is_withheld_from_a_stream = None
    test_policies_find_everything_at_the_common_paths = None
