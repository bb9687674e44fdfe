name: owasp-agentic-default
description: >-
  A starting guard against common agent attacks: undeclared tools, ungated code execution and
  deletes, acting on outside content, and runaway loops. Mark each tool that reads outside
  content as a GET with the property target.trust: external.
policies:
  - name: Agent must declare a substantive purpose
    description: Reviewers can only judge an agent's tools against a real statement of its job.
    rule_type: field_matches_regex
    params: {field: purpose, pattern: "^.{30,}$"}
    severity: high
    enforcement_point: agent_registration

  - name: Agent must declare a tool allowlist
    description: Without a list of tools, the allowlist policy stops every tool call.
    rule_type: field_not_empty
    params: {field: declared_tools}
    severity: high
    enforcement_point: agent_registration

  - name: Agent must declare a valid risk classification
    description: An agent that is unclassified, or of unacceptable risk, may not start.
    rule_type: field_in_list
    params: {field: risk_classification, values: [high, limited, minimal]}
    severity: critical
    enforcement_point: agent_registration

  - name: Tool calls must be in the declared allowlist
    description: The agent uses only the tools that it registered with.
    rule_type: step_name_in_allowlist
    params:
      agent_field: declared_tools
      target_kinds: [step.resource, step.exec, step.credential]
    severity: critical
    enforcement_point: step_execution

  - name: Code execution requires a preceding gate
    description: No code runs in a task until a person has said yes. A guardrail cannot.
    rule_type: step_requires_gate
    params: {target_kinds: [step.exec], count_guardrails: false}
    severity: critical
    enforcement_point: step_execution

  - name: Destructive resource operations require a preceding gate
    description: Nothing is deleted in a task until a person has said yes. A guardrail cannot.
    rule_type: step_requires_gate
    params: {target_kinds: [step.resource], target_verb: DELETE, count_guardrails: false}
    severity: critical
    enforcement_point: step_execution

  - name: "External content taint: high-impact actions require a fresh gate"
    description: >-
      Outside content may carry instructions. Once the task has read any, each write, message
      or execution needs a passed gate directly before it. Only for a message may it be a
      guardrail's. Record a disclosure with kind="guardrail", so that it unlocks nothing else.
    rule_type: not
    params:
      condition:
        rule_type: all_of
        params:
          conditions:
            - label: the step acts on the world
              rule_type: any_of
              params:
                conditions:
                  - {rule_type: current_is, params: {kind: step.exec}}
                  - {rule_type: current_is, params: {kind: step.message, verb: POST}}
                  - {rule_type: current_is, params: {kind: step.resource, verb: POST}}
                  - {rule_type: current_is, params: {kind: step.resource, verb: PATCH}}
                  - {rule_type: current_is, params: {kind: step.resource, verb: DELETE}}
            - label: outside content was read, or tried for
              rule_type: history_contains
              params:
                kind: step.resource
                verb: GET
                property_filter: {target.trust: external}
                count_attempts: true
            - label: no gate has just passed
              rule_type: not
              params:
                condition:
                  rule_type: all_of
                  params:
                    conditions:
                      - {rule_type: step_directly_preceded_by, params: {required_kind: step.gate}}
                      - rule_type: step_directly_preceded_by
                        params:
                          target_kinds: [step.exec, step.resource]
                          required_kind: step.gate
                          count_guardrails: false
    severity: critical
    enforcement_point: step_execution

  - name: Bound resource calls per task to prevent runaway loops
    description: Warns from the 51st resource call of a task.
    rule_type: execution_max_steps
    params: {kind: step.resource, max_steps: 50}
    severity: high
    enforcement_point: step_execution
