manifests: [cost-control]
paths:
  - name: tokens first warn, then stop
    steps:
      - &big {step_name: model, kind: step.model, properties: {usage: {total_tokens: 200000}}, expect: allow}
      - {<<: *big, expect: warn, violates: ["The task has used more than 250,000 tokens"]}
      - <<: *big
        expect: block
        violates: ["The task has used more than 250,000 tokens", "A task stops after 500,000 tokens"]

  - name: a paid tool
    steps:
      - &paid {step_name: render, kind: step.resource, verb: POST, properties: {usage: {cost_usd: 2.5}}, expect: allow}
      - *paid
      - {<<: *paid, expect: block, violates: [Paid tools cost at most 5 dollars a task]}

  - name: the 51st model call
    steps: [
       &m {step_name: model, kind: step.model, expect: allow},
       *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m,
       *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m, *m,
       *m, *m, *m,
       {<<: *m, expect: block, violates: [A task makes at most 50 model calls]}]

  - name: the 101st tool call
    steps: [
       &t {step_name: search, kind: step.resource, verb: GET, expect: allow},
       *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t,
       *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t,
       *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t,
       *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t, *t,
       *t, *t, *t, *t, *t, *t, *t,
       {<<: *t, expect: block, violates: [A task makes at most 100 tool calls]}]

  - name: the 101st command
    steps: [
       &c {step_name: shell, kind: step.exec, expect: allow},
       *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c,
       *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c,
       *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c,
       *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c, *c,
       *c, *c, *c, *c, *c, *c, *c,
       {<<: *c, expect: block, violates: [A task runs at most 100 commands]}]
