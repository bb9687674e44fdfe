# What url() calls private, beside names with no dot and addresses that are not for the internet.
# A manifest adds to these lists under `parsers: {url: ...}`.

# Each covers the names below it.
private_domains:
  [
    localhost, localdomain, local, internal, intranet, private, corp, home, lan, home.arpa, svc,
    metadata.goog,
    # Public names that lead to this machine, or to whatever address is written in them.
    localtest.me, lvh.me, vcap.me, nip.io, sslip.io, xip.io, traefik.me, 1u.ms, rbndr.us,
  ]

private_networks:
  - 168.63.129.16/32 # Azure's service for its own machines
  - 192.0.0.0/24 # protocols' own addresses
  - 224.0.0.0/4 # multicast
  - ff00::/8 # multicast
  - fec0::/10 # site-local
  - 2002::/16 # tunnels to any IPv4 address
  - 64:ff9b:1::/48 # a site's own gateway to IPv4
