"""Both SDKs pass the conformance suite."""

from sdk_support import OpenAI, PydanticAI, read, scripted

from kyvvu_core import KyvvuBlockedError
from kyvvu_core.testing import IntegrationSuite


class TestOpenAI(IntegrationSuite):
    sdk = OpenAI

    def run_agent(self, kv, script):
        chat = self.sdk(kv, scripted(script), script.tools)
        try:
            return chat.run(script.request)
        finally:
            chat.end()

    def stream_agent(self, kv, script):
        chat, pieces = self.sdk(kv, scripted(script), script.tools), []
        try:
            yield from read(chat.stream(script.request), pieces)
        except KyvvuBlockedError:
            yield from pieces
            raise


class TestPydanticAI(TestOpenAI):
    sdk = PydanticAI
