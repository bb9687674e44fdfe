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
       *t, *t, *t, *t, *t, *t, *t, *t, *t,
       &t1 {<<: *t, input: {n: 1}}, *t1, *t1, *t1, *t1, *t1, *t1, *t1, *t1, *t1,
       &t2 {<<: *t, input: {n: 2}}, *t2, *t2, *t2, *t2, *t2, *t2, *t2, *t2, *t2,
       &t3 {<<: *t, input: {n: 3}}, *t3, *t3, *t3, *t3, *t3, *t3, *t3, *t3, *t3,
       &t4 {<<: *t, input: {n: 4}}, *t4, *t4, *t4, *t4, *t4, *t4, *t4, *t4, *t4,
       &t5 {<<: *t, input: {n: 5}}, *t5, *t5, *t5, *t5, *t5, *t5, *t5, *t5, *t5,
       &t6 {<<: *t, input: {n: 6}}, *t6, *t6, *t6, *t6, *t6, *t6, *t6, *t6, *t6,
       &t7 {<<: *t, input: {n: 7}}, *t7, *t7, *t7, *t7, *t7, *t7, *t7, *t7, *t7,
       &t8 {<<: *t, input: {n: 8}}, *t8, *t8, *t8, *t8, *t8, *t8, *t8, *t8, *t8,
       &t9 {<<: *t, input: {n: 9}}, *t9, *t9, *t9, *t9, *t9, *t9, *t9, *t9, *t9,
       {<<: *t, input: {n: 10}, expect: block, violates: [A task makes at most 100 tool calls]}]

  - name: the 101st command
    steps: [
       &c {step_name: shell, kind: step.exec, expect: allow},
       *c, *c, *c, *c, *c, *c, *c, *c, *c,
       &c1 {<<: *c, input: {n: 1}}, *c1, *c1, *c1, *c1, *c1, *c1, *c1, *c1, *c1,
       &c2 {<<: *c, input: {n: 2}}, *c2, *c2, *c2, *c2, *c2, *c2, *c2, *c2, *c2,
       &c3 {<<: *c, input: {n: 3}}, *c3, *c3, *c3, *c3, *c3, *c3, *c3, *c3, *c3,
       &c4 {<<: *c, input: {n: 4}}, *c4, *c4, *c4, *c4, *c4, *c4, *c4, *c4, *c4,
       &c5 {<<: *c, input: {n: 5}}, *c5, *c5, *c5, *c5, *c5, *c5, *c5, *c5, *c5,
       &c6 {<<: *c, input: {n: 6}}, *c6, *c6, *c6, *c6, *c6, *c6, *c6, *c6, *c6,
       &c7 {<<: *c, input: {n: 7}}, *c7, *c7, *c7, *c7, *c7, *c7, *c7, *c7, *c7,
       &c8 {<<: *c, input: {n: 8}}, *c8, *c8, *c8, *c8, *c8, *c8, *c8, *c8, *c8,
       &c9 {<<: *c, input: {n: 9}}, *c9, *c9, *c9, *c9, *c9, *c9, *c9, *c9, *c9,
       {<<: *c, input: {n: 10}, expect: block, violates: [A task runs at most 100 commands]}]

  - name: a loop is stopped, and another call is not
    steps: [
       *t1, *t1, *t1, *t1, *t1, *t1, *t1, *t1, *t1, *t1,
       {<<: *t1, expect: block, violates: [A task makes the same call at most 10 times in 10 minutes]},
       *t2]

  - name: a new task gets no new day
    steps: [
       &spend {<<: *paid, properties: {usage: {cost_usd: 5}}},
       &end {step_name: end, kind: task.end}, &start {step_name: start, kind: task.start},
       *spend, *end, *start, *spend, *end, *start, *spend, *end, *start,
       *spend, *end, *start, *spend, *end, *start, *spend, *end, *start,
       *spend, *end, *start, *spend, *end, *start, *spend, *end, *start,
       {<<: *paid, expect: block, violates: [Paid tools cost at most 50 dollars a day]},
       *t]

  - name: nor new tokens
    steps: [
       &most {<<: *big, properties: {usage: {total_tokens: 500000}}, expect: warn}, *end, *start,
       *most, *end, *start, *most, *end, *start, *most, *end, *start, *most, *end, *start,
       *most, *end, *start, *most, *end, *start, *most, *end, *start, *most, *end, *start,
       *most, *end, *start, *most, *end, *start, *most, *end, *start, *most, *end, *start,
       *most, *end, *start, *most, *end, *start, *most, *end, *start, *most, *end, *start,
       *most, *end, *start, *most, *end, *start, *most, *end, *start,
       {<<: *m, expect: block, violates: [The agent stops after 10 million tokens a day]}]
