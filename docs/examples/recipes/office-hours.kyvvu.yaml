manifests: [office-hours.yaml]
paths:
  - name: a Saturday is for staging only
    steps:
      - &deploy {step_name: deploy, kind: step.exec, input: {target: production},
          timestamp: 2026-01-09T16:59:00+01:00, expect: allow}
      - &saturday {<<: *deploy, timestamp: 2026-01-10T12:00:00+01:00, expect: block}
      - {<<: *saturday, input: {target: staging}, expect: allow}
