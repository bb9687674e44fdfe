name: gdpr-personal-data
description: >-
  Technical guards for personal data, with the GDPR in mind. It does not make anyone compliant. It
  needs to be told, on each tool that touches personal data: data.classification (pii, or
  special_category for the data of Article 9) and data.legal_basis. On each tool that sends data
  to another party: target.trust: external, and target.transfer_basis (eea, adequacy or
  safeguards).
policies:
  - name: The agent has a purpose and an owner
    description: For the record of processing (Articles 5 and 30).
    rule_type: all_of
    params:
      conditions:
        - {rule_type: field_not_empty, params: {field: purpose}}
        - {rule_type: field_not_empty, params: {field: owner_id}}
    severity: high
    enforcement_point: agent_registration

  - name: Personal data is used only on a stated legal basis
    description: One of the six in Article 6. Whether it really applies is for you to judge.
    rule_type: any_of
    params:
      conditions:
        - &not-personal
          rule_type: not
          params:
            condition:
              rule_type: field_matches_regex
              params: {field: properties.data.classification, pattern: '^(pii|special_category)$'}
        - rule_type: field_in_list
          params:
            field: properties.data.legal_basis
            values:
              [consent, contract, legal_obligation, vital_interests, public_task, legitimate_interests]
    severity: critical
    enforcement_point: step_execution

  - name: Special categories need a person's yes
    description: Health, beliefs and the other data of Article 9.
    rule_type: any_of
    params:
      conditions:
        - rule_type: not
          params:
            condition:
              rule_type: field_matches_regex
              params: {field: properties.data.classification, pattern: '^special_category$'}
        - rule_type: step_requires_gate
          params:
            target_kinds: &acting [step.resource, step.message, step.exec, step.self, step.model]
            gate_kind: human
    severity: critical
    enforcement_point: step_execution

  - name: Personal data goes to another party only on a transfer basis
    description: Applies from the first step that touches personal data (Articles 44 to 46).
    rule_type: any_of
    params:
      conditions:
        - rule_type: not
          params:
            condition:
              rule_type: field_in_list
              params: {field: properties.target.trust, values: [external]}
        - rule_type: field_in_list
          params: {field: properties.target.transfer_basis, values: [eea, adequacy, safeguards]}
        - &none-so-far
          rule_type: all_of
          params:
            conditions:
              - *not-personal
              - rule_type: tainted_path_block
                params: &personal
                  target_kinds: *acting
                  taint_kind: step.resource
                  taint_property_filter: {data.classification: pii}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.exec}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.self}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.message}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.model}}
              - rule_type: tainted_path_block
                params: &special
                  target_kinds: *acting
                  taint_kind: step.resource
                  taint_property_filter: {data.classification: special_category}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.exec}}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.self}}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.message}}
              - {rule_type: tainted_path_block, params: {<<: *special, taint_kind: step.model}}
    severity: critical
    enforcement_point: step_execution

  - name: Personal data may be going into the agent's memory
    description: Memory outlives the task, and an erasure request must reach it (Articles 5 and 17).
    rule_type: any_of
    params:
      conditions:
        - rule_type: not
          params:
            condition:
              rule_type: any_of
              params:
                conditions:
                  - {rule_type: current_is, params: {kind: step.self, verb: POST}}
                  - {rule_type: current_is, params: {kind: step.self, verb: PATCH}}
        - *none-so-far
    severity: high
    enforcement_point: step_execution
