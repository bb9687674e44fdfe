name: eu-ai-act-minimal
description: >-
  Checks that an agent is described and owned, and warns when model output goes out with no
  disclosure gate, as Article 50 of the EU AI Act has in mind. Record that gate with the kind
  guardrail, so that it is not taken for a person's yes. It does not make anyone compliant.
policies:
  - name: Agent must have a documented purpose
    description: The record says what the agent is for.
    rule_type: field_not_empty
    params: {field: purpose}
    severity: high
    enforcement_point: agent_registration

  - name: Agent must have an identifying name
    description: People can tell which agent acted.
    rule_type: field_not_empty
    params: {field: name}
    severity: high
    enforcement_point: agent_registration

  - name: Risk classification must be valid
    description: The agent has one of the three classes that may be operated.
    rule_type: field_in_list
    params: {field: risk_classification, values: [high, limited, minimal]}
    severity: critical
    enforcement_point: agent_registration

  - name: Agent must have a designated owner
    description: Someone answers for the agent.
    rule_type: field_not_empty
    params: {field: owner_id}
    severity: medium
    enforcement_point: agent_registration

  - name: Agent purpose must be substantive
    description: The purpose is more than a word or two.
    rule_type: field_matches_regex
    params: {field: purpose, pattern: "^.{20,}$"}
    severity: medium
    enforcement_point: agent_registration

  - name: AI-generated content must be marked before delivery
    description: >-
      Between the last model call and sending its output, a gate with kind="guardrail" records
      that the content was marked as generated. Without that kind it is taken for a person's yes.
    rule_type: not
    params:
      condition:
        rule_type: all_of
        params:
          conditions:
            - label: the step delivers something
              rule_type: any_of
              params:
                conditions:
                  - {rule_type: current_is, params: {kind: step.message, verb: POST}}
                  - rule_type: current_is
                    params:
                      kind: step.resource
                      verb: POST
                      property_filter: {target.trust: external}
            - label: a model has answered
              rule_type: history_contains
              params: {kind: step.model, count_attempts: false}
            - label: no gate has passed since the last model call
              rule_type: not
              params:
                condition:
                  rule_type: step_preceded_by_without_intervening
                  params:
                    required_kind: step.gate
                    forbidden_intervening: [step.model]
                    target_kinds: [step.message, step.resource]
    severity: high
    enforcement_point: step_execution

  - name: Chatbot disclosure gate required before outbound messages
    description: >-
      Before the first message, a gate with kind="guardrail" records that the person was told it
      is an AI. Without that kind it is taken for a person's yes.
    rule_type: step_requires_gate
    params: {target_kinds: [step.message], target_verb: POST}
    severity: high
    enforcement_point: step_execution
