"""`kyvvu serve`: starting the server."""

import socket
from typing import Annotated

from typer import Option, echo

from kyvvu_core.cli.options import LogLocation, locations, manifest_option
from kyvvu_core.cli.terminal import fail, warn
from kyvvu_core.loading.settings import Settings, read_environment
from kyvvu_core.plugins.manager import installed_plugins, plugin_manager, rule_types
from kyvvu_core.policies.effects import MODES
from kyvvu_core.policies.manifest import BASELINE
from kyvvu_core.policies.source import PolicySource
from kyvvu_core.vocabulary.errors import missing_extra
from kyvvu_core.vocabulary.values import printable

_FIRST_KEYS = """
To sign in, make yourself a key in another terminal, and paste it at {url}
  kyvvu keys create YOUR_NAME --role approver
Each agent needs one too, as its api_key:
  kyvvu keys create AGENT_KEY --role agent"""


def serve(
    manifest: Annotated[
        list[str] | None,
        manifest_option("Default: KV_POLICY_FILE, or the baseline.", "--policy-file"),
    ] = None,
    baseline: Annotated[bool, Option("--baseline", help="Add the baseline.")] = False,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    log_location: LogLocation = None,
    tls_cert: Annotated[str | None, Option(metavar="PEM", help="Serve HTTPS.")] = None,
    tls_key: Annotated[str | None, Option(metavar="PEM", help="Its private key.")] = None,
    allow_ungoverned: Annotated[
        bool, Option("--allow-ungoverned", help="Start even if no policy is in effect.")
    ] = False,
    key_share: Annotated[
        float, Option(min=0.01, max=1, help="The part of its time that one of several keys gets.")
    ] = 0.25,
    key_rate: Annotated[int, Option(min=1, help="The requests a second of any one key.")] = 3000,
) -> None:
    """Serve policies, decisions over REST, the pages and the approvals inbox."""
    try:
        from kyvvu_core.remote.connection import is_loopback
        from kyvvu_core.server.service import Service
        from kyvvu_core.server.shares import Shares
        from kyvvu_core.server.transport import Server
        from kyvvu_core.server.webhook.sender import Receiver, checked_url
    except ImportError as error:
        raise missing_extra("kyvvu serve", "server") from error

    settings = Settings(read_environment())
    files = settings.several("policy_file", manifest) or list(BASELINE)
    files = list(dict.fromkeys([*files, *(BASELINE if baseline else ())]))
    mode = settings.choice("mode", None, MODES, "enforce")
    source = PolicySource(files, (), rule_types(plugin_manager(installed_plugins())), mode=mode)
    fully = settings.log_fully()
    settings.get("log_location", None)
    memory_key = settings.get("memory_key", None)
    webhook_url, secret = settings.get("webhook_url", None), settings.get("webhook_secret", None)
    public_url = settings.get("public_url", None)
    settings.refuse_misspelt()
    receiver = Receiver(webhook_url, secret) if webhook_url else None
    public_url = public_url and str(checked_url("KV_PUBLIC_URL", public_url))
    shares = Shares(key_share, key_rate)
    service = Service(source, locations(log_location), shares, *fully, memory_key)
    if not service.status().policy_count and not allow_ungoverned:
        fail("No policy is in effect. To serve all the same, pass --allow-ungoverned.")
    if tls_key and not tls_cert:
        fail("--tls-key needs --tls-cert.")
    try:
        server = Server(service, tls_cert, tls_key)
    except OSError as error:
        fail(f"Cannot use the certificate {tls_cert} with {tls_key or 'no --tls-key'}: {error}")
    listener = _listen(host, port)
    if not tls_cert and not is_loopback(host):
        warn("Keys would cross the network in clear. Pass --tls-cert, or put a TLS proxy first.")
    place = f"[{host}]" if ":" in host else host
    url = f"{'https' if tls_cert else 'http'}://{place}:{listener.getsockname()[1]}"
    status = service.status()
    lines = [
        f"Kyvvu is serving on {url}",
        f"  Policies: {status.policy_count}, from {status.source}",
        f"  Journal:  {service.database.shown}",
    ]
    if receiver:
        service.add_webhook(receiver, public_url or url)
        lines.append(f"  Webhook:  on, with links to {public_url or url} (KV_PUBLIC_URL)")
    if status.shadow_notice:
        lines.append(f"  Notice:   {status.shadow_notice}")
    if not any(key.role != "agent" and key.revoked is None for key in service.keys.all()):
        lines += _FIRST_KEYS.format(url=url).splitlines()
        if log_location:
            lines.append("Give both the same --log-location as this server.")
    # On stderr, since stdout may be a sink.
    echo("\n".join(map(printable, lines)), err=True)
    service.start_background_jobs()
    server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        fail(f"Cannot listen on {host}:{port}: {error.strerror}")
    # Connections inherit it. Without it, each reply can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
