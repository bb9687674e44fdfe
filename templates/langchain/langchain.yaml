name: langchain
version: "1"
description: >-
  Maps the callbacks of LangChain and LangGraph. The context has event, kind and name. Steps add
  task_id. Model, tool, retriever and custom events add metadata and tags; models add serialized,
  model and provider; tools add serialized and tool_args; retrievers add retriever; custom events
  add data. The start and the incoming message add inputs, the end and the answer add outputs.
context: [metadata, tags, serialized, tool_args, retriever, inputs, outputs]
rules:
  - {id: start, match: {event: on_chain_start}, behavior: {kind: task.start, step_name: chain}}
  - {id: end, match: {event: on_chain_end}, behavior: {kind: task.end, step_name: chain}}
  - {id: error, match: {event: on_chain_error}, behavior: {kind: task.error, step_name: chain}}
  - {id: idle, match: {event: on_turn_end}, behavior: {kind: task.idle}}

  - id: message-in
    match: {event: on_message_in}
    behavior: {kind: step.message, verb: GET, step_name: user_input}

  - id: message-out
    match: {event: on_message_out}
    behavior: {kind: step.message, verb: POST, step_name: agent_response}

  - id: model
    match: {event: on_llm_start}
    behavior:
      kind: step.model
      properties:
        model: "{{ model }}"
        provider: "{{ provider | default('unknown') }}"

  - id: tool
    match: {event: on_tool_start}
    behavior:
      kind: step.resource
      verb: POST
      properties:
        target:
          resource_type: tool
          host: "{{ tool_args.url | omit_empty }}"
        command: "{{ tool_args.command | omit_empty }}"

  - id: retriever
    match: {event: on_retriever_start}
    behavior:
      kind: step.resource
      verb: GET
      properties:
        target: {resource_type: retriever}
        retriever: "{{ retriever }}"

  - {id: custom, match: {event: on_custom_event}, behavior: {kind: step.unknown}}

  - id: interrupt
    match: {event: on_interrupt}
    behavior: {kind: step.gate, properties: {kind: human}}
