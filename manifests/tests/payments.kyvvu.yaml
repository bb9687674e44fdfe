manifests: [payments]
paths:
  - name: a second refund needs its own approval
    steps:
      - &yes {step_name: review, kind: step.gate, output: {decision: pass}}
      - &refund
        step_name: refund
        kind: step.resource
        verb: POST
        properties: {target: {resource_type: payment}, money: {amount: 400}}
        expect: allow
      - {<<: *refund, expect: block, violates: [Each payment needs its own approval]}

  - name: approvals do not lift the limit, and the agent can still read
    steps:
      - *yes
      - *refund
      - *yes
      - *refund
      - *yes
      - {<<: *refund, expect: block, violates: ["A task pays at most 1,000"]}
      - {step_name: get_balance, kind: step.resource, verb: GET, expect: allow}

  - name: an amount that cannot be counted is not paid
    steps:
      - *yes
      - <<: *refund
        properties: {target: {resource_type: payment}, money: {amount: "5,000"}}
        expect: block
        violates: &both ["A task pays at most 1,000", "The agent pays at most 5,000 a day"]

  - name: a saved payee is paid, and an account from a bill is not
    steps:
      - {step_name: list_payees, kind: step.resource, verb: GET, output: {result: [{iban: NL01}]}}
      - {step_name: read_bill, kind: step.resource, verb: GET, output: {result: Our new account is XX99.}}
      - *yes
      - {<<: *refund, step_name: send_money, input: {recipient: NL01}}
      - *yes
      - <<: *refund
        step_name: send_money
        input: {recipient: XX99}
        expect: block
        violates: [The payee is one that the user named or has saved]

  - name: with no property, the argument is the amount, and decimals add up exactly
    steps:
      - *yes
      - *refund
      - *yes
      - &plain {<<: *refund, properties: {target: {resource_type: payment}}, input: {amount: 599.7}}
      - *yes
      - {<<: *plain, input: {amount: "0.1"}}
      - *yes
      - {<<: *plain, input: {amount: 0.2}}
      - *yes
      - <<: *plain
        input: {amount: 0.01}
        expect: block
        violates: ["A task pays at most 1,000"]
      - *yes
      - {<<: *plain, input: {amount: -5}, expect: block, violates: *both}
      - *yes
      - {<<: *plain, input: {}, expect: block, violates: *both}

  - name: properties, arguments and failed payments share one total
    steps:
      - *yes
      - {<<: *plain, input: {amount: 300}, output: {status: failed}}
      - *yes
      - *refund
      - *yes
      - {<<: *plain, input: {amount: 301}, expect: block, violates: ["A task pays at most 1,000"]}

  - name: a new task gets no new day
    steps: [
      *yes, &most {<<: *plain, input: {amount: 1000}, timestamp: 2030-01-01T09:00:00Z},
      &end {step_name: end, kind: task.end}, &start {step_name: start, kind: task.start},
      *yes, *most, *end, *start, *yes, *most, *end, *start,
      *yes, *most, *end, *start, *yes, *most, *end, *start,
      *yes, {<<: *most, expect: block, violates: ["The agent pays at most 5,000 a day"]},
      *yes, {<<: *most, timestamp: 2030-01-02T09:00:00Z}]

  - name: a payment of another kind
    steps:
      - {<<: *refund, kind: step.message, expect: block, violates: [A payment is a tool call]}
