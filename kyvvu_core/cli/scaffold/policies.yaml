name: hello-kyvvu
policies:
  - name: Agent must say what it is for
    rule_type: field_not_empty
    params: {field: purpose}
    then: block
    enforcement_point: agent_registration

  - name: Tool calls must be in the declared allowlist
    kind: [step.resource, step.exec, step.credential]
    rule_type: step_name_in_allowlist
    params: {agent_field: declared_tools}
    then: block

  - name: Code execution requires a preceding gate
    rule_type: step_requires_gate
    params:
      target_kinds: [step.exec]
      count_guardrails: false  # Only a person's yes will do.
    then: block
