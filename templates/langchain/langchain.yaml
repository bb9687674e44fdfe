name: langchain
version: "1"
rules:
  - {id: start, match: {event: on_chain_start}, behavior: {kind: task.start, step_name: chain}}
  - {id: end, match: {event: on_chain_end}, behavior: {kind: task.end, step_name: chain}}
  - {id: error, match: {event: on_chain_error}, behavior: {kind: task.error, step_name: chain}}
