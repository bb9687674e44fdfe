manifests: [card-numbers.yaml]
paths:
  - name: only the answer with a card is withheld
    steps:
      - &answer {step_name: answer, kind: step.message, verb: POST, input: {text: It is paid.}, expect: allow}
      - {<<: *answer, input: {text: Your card is 4111 1111 1111 1111.}, expect: block}
