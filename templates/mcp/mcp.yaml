name: mcp
version: "1"
description: >-
  Maps the requests that pass through `kyvvu mcp`. The context has kind and name. Steps add task_id,
  method and server; tools, prompts and resources add tool_args.
context: [method, server, tool_args]
rules:
  - id: tool
    match: {method: tools/call}
    behavior:
      kind: step.resource
      verb: POST
      properties:
        target:
          resource_type: tool
          host: "{{ tool_args.url | omit_empty }}"
        command: "{{ tool_args.command | omit_empty }}"

  # A prompt's arguments reach the server as a tool's do, and it may act on them.
  - id: prompt
    match: {method: prompts/get}
    behavior:
      kind: step.resource
      verb: POST
      properties:
        target:
          resource_type: prompt
          host: "{{ tool_args.url | omit_empty }}"

  - id: resource
    match: {method: resources/read}
    behavior:
      kind: step.resource
      verb: GET
      properties:
        target:
          resource_type: resource
          host: "{{ tool_args.uri }}"

  - {id: sampling, match: {method: sampling/createMessage}, behavior: {kind: step.model}}
