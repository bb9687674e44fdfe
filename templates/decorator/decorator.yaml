name: decorator
version: "1"
description: >-
  Derives properties from the arguments of a @kv.step function. The context has kind, verb,
  name, and kwargs (the arguments by parameter name).
rules:
  - id: model
    match: {kind: step.model}
    behavior:
      kind: step.model
      properties:
        model: "{{ kwargs.model | default('unknown') }}"
        provider: "{{ kwargs.provider | omit_empty }}"
        model_params: {temperature: "{{ kwargs.temperature | omit_empty }}"}

  - id: resource
    match: {kind: step.resource}
    behavior:
      kind: step.resource
      verb: "{{ verb }}"
      properties:
        target:
          host: "{{ kwargs.url | omit_empty }}"
          resource_type: "{{ kwargs.resource_type | default('unknown') }}"

  - id: message-out
    match: {kind: step.message, verb: POST}
    behavior:
      kind: step.message
      verb: POST
      properties:
        message:
          channel: "{{ kwargs.channel | default('unknown') }}"
          recipient: "{{ kwargs.recipient }}"

  - id: message-in
    match: {kind: step.message, verb: GET}
    behavior:
      kind: step.message
      verb: GET
      properties:
        message: {channel: "{{ kwargs.channel | default('unknown') }}"}

  - id: credential
    match: {kind: step.credential}
    behavior:
      kind: step.credential
      verb: "{{ verb }}"
      properties:
        auth:
          credential_name: "{{ kwargs.name | default('unknown') }}"
          provider: "{{ kwargs.provider | default('unknown') }}"

  - id: exec
    match: {kind: step.exec}
    behavior:
      kind: step.exec
      properties:
        command: "{{ kwargs.command | omit_empty }}"

  - {id: start, match: {kind: task.start}, behavior: {kind: task.start}}
  - {id: end, match: {kind: task.end}, behavior: {kind: task.end}}
  - {id: error, match: {kind: task.error}, behavior: {kind: task.error}}
  - {id: idle, match: {kind: task.idle}, behavior: {kind: task.idle}}
