name: openai
version: "1"
description: >-
  Maps the steps of the OpenAI Agents SDK. The context has kind, verb, name and kwargs (the
  step's input). Shell, patch and hosted tools add tool_type.
context: [tool_type]
rules:
  - id: shell
    match: {tool_type: shell}
    behavior: {kind: step.exec, properties: {command: "{{ kwargs.command | omit_empty }}"}}

  - id: create-file
    match: {tool_type: create_file}
    behavior: {kind: step.resource, verb: POST, properties: &file {target: {resource_type: file}}}
  - {id: update-file, match: {tool_type: update_file}, behavior: {kind: step.resource, verb: PATCH, properties: *file}}
  - {id: delete-file, match: {tool_type: delete_file}, behavior: {kind: step.resource, verb: DELETE, properties: *file}}

  - {id: code, match: {tool_type: code_interpreter}, behavior: {kind: step.exec}}

  - id: web-search
    match: {tool_type: web_search}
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
