name: claude
version: "1"
description: >-
  Maps the hooks of Claude Code and the Claude Agent SDK. The context has kind, verb, name and
  kwargs. A tool call adds tool, its full name, which for an MCP tool is mcp__SERVER__NAME,
  and then also server.
context: [tool, server]
rules:
  - id: shell
    match: {tool: Bash}
    behavior: &shell {kind: step.exec, properties: {command: "{{ kwargs.command | omit_empty }}"}}
  - {id: powershell, match: {tool: PowerShell}, behavior: *shell}
  - {id: monitor, match: {tool: Monitor}, behavior: *shell}
  - {id: workflow, match: {tool: Workflow}, behavior: {kind: step.exec}}

  - id: read
    match: {tool: Read}
    behavior: &read {kind: step.resource, verb: GET, properties: &file {target: {resource_type: file}}}
  - {id: glob, match: {tool: Glob}, behavior: *read}
  - {id: grep, match: {tool: Grep}, behavior: *read}
  - {id: write, match: {tool: Write}, behavior: {kind: step.resource, verb: POST, properties: *file}}
  - {id: edit, match: {tool: Edit}, behavior: &edit {kind: step.resource, verb: PATCH, properties: *file}}
  - {id: notebook, match: {tool: NotebookEdit}, behavior: *edit}

  - id: fetch
    match: {tool: WebFetch}
    behavior: &web
      kind: step.resource
      verb: GET
      properties:
        target: {resource_type: web, trust: external, host: "{{ kwargs.url | omit_empty }}"}
  - {id: search, match: {tool: WebSearch}, behavior: *web}

  # These touch only the conversation. What a sub-agent or a skill then does is judged by itself.
  - id: own-work
    match:
      server: null
      name_pattern: "^(Agent|Skill|CronCreate|CronDelete|ScheduleWakeup|Task(Create|Update|Stop)|TodoWrite|(Enter|Exit)PlanMode|AskUserQuestion|ReportFindings)$"
    behavior: {kind: step.self, verb: POST}
  - id: own-lookups
    match: {server: null, name_pattern: "^(ToolSearch|CronList|ListAgents|Task(Get|List|Output))$"}
    behavior: {kind: step.self, verb: GET}

  - id: other-tool
    match: {kind: step.resource}
    behavior:
      kind: step.resource
      verb: "{{ verb }}"
      properties:
        target: {resource_type: tool, host: "{{ kwargs.url | omit_empty }}"}
        command: "{{ kwargs.command | omit_empty }}"
