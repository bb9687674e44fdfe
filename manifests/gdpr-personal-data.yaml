name: gdpr-personal-data
description: >-
  Technical guards for personal data, with the GDPR in mind. It does not make anyone compliant. It
  needs to be told, on each tool that touches personal data: data.classification (pii, or
  special_category for the data of Article 9) and data.legal_basis. On each tool that sends data
  to another party: target.trust: external, and target.transfer_basis (eea, adequacy or
  safeguards).

define:
  has_data: type(properties.?data.orValue(null)) == map
  has_target: type(properties.?target.orValue(null)) == map
  # A step has one classification, or a list of them.
  classes: 'has_data ? [properties.data.?classification.orValue("")].flatten() : []'
  is_special: '"special_category" in classes'
  is_personal: is_special || "pii" in classes

policies:
  - name: The agent has a purpose and an owner
    description: For the record of processing (Articles 5 and 30).
    rule_type: all_of
    params:
      conditions:
        - {rule_type: field_not_empty, params: {field: purpose}}
        - {rule_type: field_not_empty, params: {field: owner_id}}
    then: warn
    enforcement_point: agent_registration

  - name: Personal data is used only on a stated legal basis
    description: One of the six in Article 6. Whether it really applies is for you to judge.
    when: is_personal
    rule_type: field_in_list
    params:
      field: properties.data.legal_basis
      values: [consent, contract, legal_obligation, vital_interests, public_task, legitimate_interests]
    then: block

  - name: Special categories need a person's yes
    description: Health, beliefs and the other data of Article 9.
    when: is_special
    rule_type: step_requires_gate
    params:
      target_kinds: &acting
        [step.resource, step.message, step.exec, step.self, step.model, step.credential, step.unknown]
      gate_kind: human
    then: block

  - name: Personal data goes to another party only on a transfer basis
    description: Applies from the first step that touches personal data (Articles 44 to 46).
    when: >-
      has_target && properties.target.?trust.orValue("") == "external"
      && !(properties.target.?transfer_basis.orValue("") in ["eea", "adequacy", "safeguards"])
    rule_type: all_of
    params: &none-so-far
      conditions:
        - rule_type: not
          params:
            condition:
              rule_type: field_matches_regex
              params: {field: properties.data.classification, pattern: '^(pii|special_category)$'}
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
    then: block

  - name: Personal data may be going into the agent's memory
    description: Memory outlives the task, and an erasure request must reach it (Articles 5 and 17).
    kind: step.self
    verb: [POST, PATCH]
    rule_type: all_of
    params: *none-so-far
    then: warn
