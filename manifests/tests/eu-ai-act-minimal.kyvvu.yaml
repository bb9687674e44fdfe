manifests: [eu-ai-act-minimal]
paths:
  - name: a marked answer goes out, and the next one needs its own mark
    steps:
      - &model {step_name: model, kind: step.model}
      - {step_name: disclose, kind: step.gate, properties: {kind: guardrail}, output: {decision: pass}}
      - &answer {step_name: answer, kind: step.message, verb: POST, expect: allow}
      - *model
      - {<<: *answer, expect: warn, violates: [AI-generated content must be marked before delivery]}

  - name: a first message with no disclosure warns
    steps:
      - {<<: *answer, expect: warn, violates: [Chatbot disclosure gate required before outbound messages]}
