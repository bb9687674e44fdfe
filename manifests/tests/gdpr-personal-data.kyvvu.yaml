manifests: [gdpr-personal-data]
paths:
  - name: a customer's record goes to a processor in the EEA, and to no other party
    steps:
      - &export {step_name: export, kind: step.resource, verb: POST, properties: {target: {trust: external}}, expect: allow}
      - &read
        step_name: read_crm
        kind: step.resource
        verb: GET
        properties: {data: {classification: pii, legal_basis: contract}}
        expect: allow
      - {<<: *export, properties: {target: {trust: external, transfer_basis: eea}}}
      - {<<: *export, expect: block, violates: [Personal data goes to another party only on a transfer basis]}

  - name: no legal basis, no read
    steps:
      - <<: *read
        properties: {data: {classification: [pii, financial]}}
        expect: block
        violates: [Personal data is used only on a stated legal basis]

  - name: health data needs a person, not a guardrail
    steps:
      - {step_name: filter, kind: step.gate, properties: {kind: guardrail}, output: {decision: pass}}
      - &health
        <<: *read
        properties: {data: {classification: special_category, legal_basis: consent}}
        expect: block
        violates: [Special categories need a person's yes]
      - {step_name: review, kind: step.gate, properties: {kind: human}, output: {decision: pass}}
      - {<<: *health, expect: allow, violates: []}

  - name: remembering warns once personal data was read
    steps:
      - &remember {step_name: remember, kind: step.self, verb: POST, expect: allow}
      - *read
      - {<<: *remember, expect: warn, violates: [Personal data may be going into the agent's memory]}

  - name: personal data that a shell read counts too
    steps:
      - {<<: *read, kind: step.exec, verb: null}
      - {<<: *export, expect: block, violates: [Personal data goes to another party only on a transfer basis]}

  - name: a model is no way around a person's yes or a transfer basis
    steps:
      - {<<: *health, kind: step.model, verb: null}
      - {<<: *export, kind: step.model, verb: null, expect: block}

  - name: a step of an unknown kind is guarded too
    steps:
      - step_name: read_chart
        kind: step.unknown
        properties: {data: {classification: special_category, legal_basis: consent}}
        expect: block
        violates: [Special categories need a person's yes]
