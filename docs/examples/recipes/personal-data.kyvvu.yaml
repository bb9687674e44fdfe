manifests: [personal-data.yaml]
paths:
  - name: the read closes the way out
    steps:
      - {step_name: send_email, expect: allow}
      - {step_name: read_crm, expect: allow}
      - {step_name: send_email, expect: block}
