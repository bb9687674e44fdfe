name: pydantic_ai
version: "1"
description: >-
  Maps the steps of Pydantic AI. The context has kind, verb, name and kwargs (the step's input).
  Native tools add tool_type.
context: [tool_type]
rules:
  - {id: code, match: {tool_type: code_execution}, behavior: {kind: step.exec}}

  - id: web-search
    match: {tool_type: web_search}
    behavior: {kind: step.resource, verb: GET, properties: {target: {resource_type: web}}}

  - id: web-fetch
    match: {tool_type: web_fetch}
    behavior: {kind: step.resource, verb: GET, properties: {target: {resource_type: web}}}

  - id: file-search
    match: {tool_type: file_search}
    behavior: {kind: step.resource, verb: GET, properties: {target: {resource_type: retriever}}}

  - id: tool
    match: {kind: step.resource}
    behavior:
      kind: step.resource
      verb: POST
      properties:
        target:
          resource_type: tool
          host: "{{ kwargs.url | omit_empty }}"
        command: "{{ kwargs.command | omit_empty }}"

  - id: exec
    match: {kind: step.exec}
    behavior: {kind: step.exec, properties: {command: "{{ kwargs.command | omit_empty }}"}}
