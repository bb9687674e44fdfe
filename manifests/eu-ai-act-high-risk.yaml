name: eu-ai-act-high-risk
description: >-
  Human oversight of a high-risk agent, with Article 14 of the EU AI Act in mind. It does not make
  anyone compliant. It needs to be told: the agent's risk class (it binds high, unacceptable and
  unclassified agents), its declared tools, which tools only read (verb GET), and the property
  decision.affects_person: true on each tool that decides about a person.

define:
  has_decision: type(properties.?decision.orValue(null)) == map
  has_message: type(properties.?message.orValue(null)) == map
  recipients: "[?input.?to, ?input.?cc, ?input.?bcc, ?input.?recipient, ?input.?recipients,
    has_message ? properties.message.?recipient.orValue(null) : null]"
  is_answer: step.kind == "step.message" && recipients.all(each, each in [null, "", []])
  changes_something: step.verb != "GET" && !is_answer

policies:
  - name: A high-risk agent has a purpose, an owner and a maintainer
    description: Oversight is given to people who can be named.
    rule_type: all_of
    params:
      conditions:
        - {rule_type: field_matches_regex, params: {field: purpose, pattern: '\S.{29,}'}}
        - {rule_type: field_not_empty, params: {field: owner_id}}
        - {rule_type: field_not_empty, params: {field: maintainer_id}}
    risk_classification: high
    then: block
    enforcement_point: agent_registration

  - name: A high-risk agent uses only its declared tools
    rule_type: step_name_in_allowlist
    params:
      agent_field: declared_tools
      target_kinds: [step.resource, step.exec, step.credential]
    risk_classification: high
    then: block

  - name: A person agrees before the agent changes anything
    description: A guardrail's yes does not count.
    when: changes_something
    rule_type: step_requires_gate
    params:
      target_kinds: &acting [step.resource, step.exec, step.credential, step.message]
      gate_kind: human
    risk_classification: high
    then: block

  - name: Each decision about a person has its own human review
    description: An approval of the call, or a person's gate as the very step before it.
    when: >-
      has_decision
      && !(properties.decision.?affects_person.orValue(false) in [false, 0, null, "", "false"])
    rule_type: step_requires_gate
    params:
      target_kinds:
        [step.resource, step.exec, step.credential, step.self, step.message, step.model, step.unknown]
      gate_kind: human
      max_steps_since_gate: 1
    risk_classification: high
    then: block

  - name: A person's no stops the agent
    description: After a gate that a person denied, the task can only read and answer.
    when: changes_something
    rule_type: tainted_path_block
    params:
      target_kinds: *acting
      taint_kind: step.gate
      taint_property_filter: {kind: human}
      taint_output_filter: {decision: deny}
    risk_classification: high
    then: block
