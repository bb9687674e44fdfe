name: crewai
version: "1"
description: >-
  Maps CrewAI's events. The context has event, kind and name. Steps add task_id, model and tool
  steps add crewai_metadata, and tool, memory and knowledge steps add tool_args.
context: [crewai_metadata, tool_args]
rules:
  - {id: start, match: {event: crew_kickoff_started}, behavior: {kind: task.start}}
  - {id: end, match: {event: crew_kickoff_completed}, behavior: {kind: task.end}}
  - {id: error, match: {event: crew_kickoff_failed}, behavior: {kind: task.error}}

  - id: message-in
    match: {event: on_message_in}
    behavior: {kind: step.message, verb: GET}

  - id: message-out
    match: {event: on_message_out}
    behavior: {kind: step.message, verb: POST}

  - id: model
    match: {event: llm_call_started}
    behavior:
      kind: step.model
      properties: {model: "{{ name }}"}

  - id: memory-read
    match: {event: memory_query_started}
    behavior:
      kind: step.self
      verb: GET
      properties: {target: {resource_type: memory}}

  - id: memory-write
    match: {event: memory_save_started}
    behavior:
      kind: step.self
      verb: "{{ verb }}"
      properties: {target: {resource_type: memory}}

  - id: knowledge-read
    match: {event: knowledge_query_started}
    behavior:
      kind: step.resource
      verb: GET
      properties: {target: {resource_type: knowledge}}

  - id: knowledge-write
    match: {event: knowledge_save_started}
    behavior:
      kind: step.resource
      verb: POST
      properties: {target: {resource_type: knowledge}}

  - id: result-read
    match: {event: result_read_started}
    behavior:
      kind: step.self
      verb: GET
      properties: {target: {resource_type: tool_result}}

  - id: tool
    match: {event: tool_usage_started}
    behavior:
      kind: step.resource
      verb: POST
      properties:
        target:
          resource_type: tool
          host: "{{ tool_args.url | omit_empty }}"
        command: "{{ tool_args.command | omit_empty }}"
